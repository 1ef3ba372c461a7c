"""`vsgl-launch`: read the flags, and serve a model until Ctrl-C."""

import argparse
import gc
import re
import resource
import signal
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from itertools import takewhile
from typing import Any, Literal, get_args, get_origin

from vsgl.launcher.follower import follow
from vsgl.launcher.foreign_flags import advise
from vsgl.launcher.server import DRAIN_SECONDS, Server
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.runtime import log, take_over_stderr
from vsgl.runtime.config import DEFAULT_PORT, Aliases, EngineConfig
from vsgl.runtime.heap import release_freed_memory

OPEN_FILES = 10240
FLAG = re.compile(r"(--?[a-zA-Z][\w.-]*)(=.*)?", re.DOTALL)


def parse_flags(arguments: list[str] | None = None) -> EngineConfig:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _make_parser()
    if problems := _unknown_flags(arguments):
        parser.exit(2, "".join(f"vsgl-launch: error: {problem}\n" for problem in problems))
    settings = vars(parser.parse_args(arguments))
    if (model := settings.pop("positional_model")) is not None and settings.setdefault("model", model) != model:
        flag = _typed_flag("model", arguments)
        parser.exit(
            2, f"vsgl-launch: error: the model is given twice, as {model} and as {flag} {settings['model']}; keep one\n"
        )
    try:
        return EngineConfig(**settings)
    except InvalidRequestError as error:
        name, _, problem = str(error).partition(":")
        parser.exit(2, f"vsgl-launch: error: {_typed_flag(name.partition('.')[0], arguments)}:{problem}\n")


def _unknown_flags(arguments: list[str]) -> list[str]:
    """This comes before argparse, which would read llama-server's `-ctk` as `-c tk`, and its `-hft` as `-h`."""
    known = ["-h", "--help", "--version", *(flag for name in EngineConfig.model_fields for flag in _flags(name))]
    given = [found[1] for word in takewhile(lambda word: word != "--", arguments) if (found := FLAG.fullmatch(word))]
    return [f"{flag}: {advise(flag, known)}" for flag in given if flag not in known]


class _Store(argparse.Action):
    """Keeps a flag's value, unless that is how another engine asks for the default."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        is_default = any(flag in mark.flags and value in mark.for_default for mark in _aliases(self.dest))
        setattr(namespace, self.dest, None if is_default else value)


def _make_parser() -> argparse.ArgumentParser:
    """A flag that is not given is left out of the result, so that `EngineConfig` supplies its default."""
    parser = argparse.ArgumentParser(
        prog="vsgl-launch",
        description="Serve a model over HTTP (OpenAI's and Anthropic's APIs) and ZMQ. "
        "A flag's further names are llama-server's, vLLM's and SGLang's.",
        allow_abbrev=False,
    )
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--version", action="version", version=f"vsgl {version('vsgl')}")
    for name, field in EngineConfig.model_fields.items():
        default = DEFAULT_PORT if name == "port" else field.default
        options: dict[str, Any] = {"action": _Store, "default": argparse.SUPPRESS, "help": field.description}
        if field.annotation is bool:
            options["action"] = "store_true"
        elif get_origin(field.annotation) is tuple:
            options |= {"action": "extend", "nargs": "+"}
        elif default is not None:
            options["help"] += f" (default: {default})"
        if get_origin(field.annotation) is Literal:
            options["choices"] = get_args(field.annotation)
        parser.add_argument(*_flags(name), **options)
    parser.set_defaults(port=DEFAULT_PORT)  # `Engine` serves no HTTP by default, but this program does.
    return parser


def _flags(name: str) -> list[str]:
    """A setting's own flag, and then its aliases."""
    aliases = [flag for mark in _aliases(name) for flag in mark.flags]
    return list(dict.fromkeys(["--" + name.replace("_", "-"), *aliases]))


def _aliases(name: str) -> list[Aliases]:
    return [mark for mark in EngineConfig.model_fields[name].metadata if isinstance(mark, Aliases)]


def _typed_flag(name: str, arguments: list[str]) -> str:
    """The name by which the user gave a setting, for an error."""
    flags = _flags(name)
    typed = {argument.partition("=")[0] for argument in arguments}
    return next((flag for flag in flags if flag in typed), flags[0])


def main() -> None:
    take_over_stderr()
    config = parse_flags()
    _raise_file_limit()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            if config.node_rank:
                follow(config)
            else:
                _serve(Server(config))
    except EngineError as error:
        sys.exit(f"vsgl-launch: error: {error}")


def _raise_file_limit() -> None:
    """Each HTTP connection is an open file, and the usual limit is as low as 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def _serve(server: Server) -> None:
    try:
        server.start(findable=True)
        release_freed_memory()
        gc.freeze()  # A full collection stops every stream, so spare it the objects that the imports have made.
        while True:
            time.sleep(0.5)  # signal.pause() would miss a signal that lands on another thread.
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            log.info("stopping; open requests have %g s to finish, or press Ctrl-C again", DRAIN_SECONDS)
            server.stop()
    sys.exit(1 if server.supervisor and server.supervisor.error else 0)
