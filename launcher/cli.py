"""`vsgl-launch`: read the flags, and serve a model until Ctrl-C."""

import argparse
import gc
import resource
import signal
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Literal, get_args, get_origin

from vsgl.launcher.follower import follow
from vsgl.launcher.server import DRAIN_SECONDS, Server
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.runtime import log
from vsgl.runtime.config import DEFAULT_PORT, Aliases, EngineConfig

OPEN_FILES = 10240


def parse_flags(arguments: list[str] | None = None) -> EngineConfig:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _make_parser()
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
        parser.exit(2, f"vsgl-launch: error: {_typed_flag(name, arguments)}:{problem}\n")


def _make_parser() -> argparse.ArgumentParser:
    """A flag that is not given is left out of the result, so that `EngineConfig` supplies its default."""
    parser = argparse.ArgumentParser(
        prog="vsgl-launch",
        description="Serve a model over HTTP (OpenAI's and Anthropic's APIs) and ZMQ. "
        "A flag's further names are vLLM's and SGLang's.",
        allow_abbrev=False,
    )
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--version", action="version", version=f"vsgl {version('vsgl')}")
    for name, field in EngineConfig.model_fields.items():
        default = DEFAULT_PORT if name == "port" else field.default
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": field.description}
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
    marks = EngineConfig.model_fields[name].metadata
    return [
        "--" + name.replace("_", "-"),
        *(flag for mark in marks if isinstance(mark, Aliases) for flag in mark.flags),
    ]


def _typed_flag(name: str, arguments: list[str]) -> str:
    """The name by which the user gave a setting, for an error."""
    flags = _flags(name)
    typed = {argument.partition("=")[0] for argument in arguments}
    return next((flag for flag in flags if flag in typed), flags[0])


def main() -> None:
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
        gc.freeze()  # A full collection stops every stream, so spare it the objects that the imports have made.
        while True:
            time.sleep(0.5)  # signal.pause() would miss a signal that lands on another thread.
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            log.info("stopping; open requests have %g s to finish, or press Ctrl-C again", DRAIN_SECONDS)
            server.stop()
    sys.exit(1 if server.supervisor and server.supervisor.error else 0)
