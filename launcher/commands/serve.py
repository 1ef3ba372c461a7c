"""`vsgl serve`: one port for many models, each of which gets an engine when a request names it."""

import argparse
import gc
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vsgl.launcher.addresses import listen_for_http, url_of
from vsgl.launcher.cli import STOPPING, become_server
from vsgl.launcher.commands.users_lock import stop_when_unused
from vsgl.launcher.flags import EngineParser
from vsgl.launcher.pinning import read_user_files
from vsgl.launcher.preflight import check_disk_cache, check_parallelism, check_speculation
from vsgl.launcher.serve.catalog import Catalog, Entry
from vsgl.launcher.serve.models_file import LAUNCH_SETTINGS, read_models_file
from vsgl.protocol.durations import read_duration
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.validation import JsonObject
from vsgl.runtime import log, start_logging, take_over_stderr
from vsgl.runtime.config import DEFAULT_PORT, EngineConfig

KEEP_ALIVE = "30m"  # This is longer than Ollama's, since on a CPU a cache that is lost costs minutes to compute again.


@dataclass(frozen=True)
class ServeOptions:
    config: EngineConfig  # These are the flags, checked. It has no model.
    flags: JsonObject
    models_file: str | None
    keep_alive: float
    memory_bytes: float

    def catalog(self, models: list[str]) -> Catalog:
        return Catalog(models, self.flags, read_models_file(self.models_file))


class ServeParser(EngineParser):
    """The flags of `vsgl serve`, which the commands that start it or that list its models take too."""

    def add_serve_flags(self) -> None:
        self.add_argument(
            "--config",
            metavar="FILE",
            help="a TOML file with a table of flags for each model (default: ~/.config/vsgl/models.toml)",
        )
        self.add_argument(
            "--keep-alive",
            type=_duration,
            default=KEEP_ALIVE,
            metavar="TIME",
            help="how long an idle engine stays, such as 90s or 2h; -1 is for ever (default: %(default)s)",
        )
        self.add_argument(
            "--memory-gb",
            type=_gigabytes,
            default=math.inf,
            metavar="N",
            help="the most memory that all engines may have together (default: what is free)",
        )
        self.add_settings(without=("model", *LAUNCH_SETTINGS))

    def take_options(self, given: JsonObject, arguments: list[str]) -> ServeOptions:
        """`given` is what `read` has returned. The flags of `add_serve_flags` are taken out of it."""
        flags = {name: given.pop(name) for name in EngineConfig.model_fields if name in given}
        config = self.check({"port": DEFAULT_PORT} | flags, arguments)
        return ServeOptions(config, flags, given.pop("config"), given.pop("keep_alive"), given.pop("memory_gb") * 1e9)


def main(arguments: list[str]) -> bool:
    take_over_stderr()
    parser = ServeParser("vsgl serve", "Serve many models on one port. Flags apply to all of them.")
    parser.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help="a name from `vsgl list`, a path, or a name on the hub (default: all that `vsgl list` shows)",
    )
    parser.add_argument("--users-lock", type=Path, help=argparse.SUPPRESS)  # `vsgl run` and `vsgl launch` give this.
    parser.add_serve_flags()
    given = parser.read(arguments)
    options = parser.take_options(given, arguments)
    become_server()
    with suppress(KeyboardInterrupt):
        if given["users_lock"]:
            stop_when_unused(given["users_lock"])
        _serve(options, options.catalog(given["models"]))
    return True


def _serve(options: ServeOptions, catalog: Catalog) -> None:
    config = options.config
    start_logging(config.log_level)
    check_parallelism(config)
    check_speculation(config)
    check_disk_cache(config)
    read_user_files(config)
    with listen_for_http(config, config.port or 0) as listener:
        # FastAPI is slow to import, and the other commands that use this module's flags do not need it.
        from vsgl.api.http.server import serving
        from vsgl.api.routes import create_app
        from vsgl.launcher.serve.router import TICK_SECONDS, Router

        catalog.download_missing()
        router = Router(catalog, config, options.keep_alive, options.memory_bytes)
        with serving(listener, create_app(router), config):
            try:
                entries = catalog.scan()
                offers = router.adopt(entries)
                router.expect(offers if catalog.named else {})
                names = [one.name for offer in offers.values() for one in offer.variants()]
                _announce(catalog, entries, names, url_of(config.host, listener.getsockname()[1]))
                gc.freeze()  # A full collection stops every stream, so spare it the objects that the imports have made.
                while True:
                    time.sleep(TICK_SECONDS)
                    router.tick()
            except KeyboardInterrupt:
                log.info(STOPPING)
                router.close()
            finally:
                router.close(0)


def _announce(catalog: Catalog, entries: list[Entry], offers: list[str], url: str) -> None:
    """A model that was named must be able to run. Of those that were only found, the others are still offered."""
    unrunnable = [entry for entry in entries if not entry.runnable]
    if catalog.named and unrunnable:
        raise ModelLoadError(f"cannot serve {unrunnable[0].name}: {unrunnable[0].problem}")
    for name in catalog.unused_tables(entries):
        log.warning("the models file has a table for %s, but `vsgl list` shows no such model", name)
    if unrunnable:
        log.info("%d of the models on this machine cannot run, and `vsgl list` says why", len(unrunnable))
    log.info("offering %s", ", ".join(offers) or "no model yet; get one with `vsgl pull`")
    log.info("ready at %s", url)


def _duration(text: str) -> float:
    try:
        return read_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _gigabytes(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"it must be a number above 0, got {text!r}")
