"""`vsgl-launch`: read the flags, and serve a model until Ctrl-C."""

import gc
import resource
import signal
import sys
import time
from contextlib import suppress
from importlib.metadata import version

from vsgl.launcher.flags import EngineParser, typed_flag
from vsgl.launcher.follower import follow
from vsgl.launcher.server import DRAIN_SECONDS, Server
from vsgl.protocol.errors import EngineError
from vsgl.runtime import log, take_over_stderr
from vsgl.runtime.config import DEFAULT_PORT, EngineConfig
from vsgl.runtime.heap import release_freed_memory
from vsgl.runtime.log_writer import CONTROLS

OPEN_FILES = 10240
STOPPING = f"stopping; open requests have {DRAIN_SECONDS:g} s to finish, or press Ctrl-C again"


def parse_flags(arguments: list[str] | None = None) -> EngineConfig:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = EngineParser(
        "vsgl-launch",
        "Serve a model over HTTP (OpenAI's, Anthropic's and Ollama's APIs) and ZMQ. "
        "A flag's further names are llama-server's, vLLM's and SGLang's.",
    )
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--version", action="version", version=f"vsgl {version('vsgl')}")
    parser.add_settings()
    settings = {"port": DEFAULT_PORT} | parser.read(arguments)  # `Engine` serves no HTTP by default, but this does.
    if (model := settings.pop("positional_model")) is not None and settings.setdefault("model", model) != model:
        flag = typed_flag("model", arguments)
        parser.refuse(f"the model is given twice, as {model} and as {flag} {settings['model']}; keep one")
    return parser.check(settings, arguments)


def main() -> None:
    take_over_stderr()
    config = parse_flags()
    become_server()
    try:
        with suppress(KeyboardInterrupt):
            if config.node_rank:
                follow(config)
            else:
                _serve(Server(config))
    except EngineError as error:
        sys.exit(CONTROLS.sub("", f"vsgl-launch: error: {error}"))


def become_server() -> None:
    """SIGTERM acts as Ctrl-C does. Each HTTP connection is an open file, and the usual limit is as low as 256."""
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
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
            log.info(STOPPING)
            server.stop()
    sys.exit(1 if server.supervisor and server.supervisor.error else 0)
