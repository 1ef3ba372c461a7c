"""A server that has a model, for `vsgl run` and `vsgl launch`: the one that is running, or else a new `vsgl serve`."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock

from vsgl.checkpoint.stores import find_stored_models
from vsgl.client.commands.remote import Remote, card_path, refusal
from vsgl.launcher.addresses import listen, url_of
from vsgl.launcher.commands.activity import say, showing, warn
from vsgl.launcher.commands.serve import KEEP_ALIVE, ServeOptions
from vsgl.launcher.commands.users_lock import UsersLock
from vsgl.launcher.flags import flags_of
from vsgl.launcher.serve.catalog import by_name, is_path
from vsgl.protocol.durations import read_duration
from vsgl.protocol.errors import EngineError, EngineUnavailableError, InvalidRequestError, ModelLoadError
from vsgl.protocol.names import plain_name
from vsgl.protocol.validation import JsonObject
from vsgl.runtime import log_output, start_logging
from vsgl.runtime.host import user_folder
from vsgl.runtime.keys import API_KEY_VARIABLE

VSGL = (sys.executable, "-P", "-c", "from vsgl.launcher.commands.main import main; main()")
ADDRESS_SETTINGS = ("host", "port", "api_key")  # These say where a server is, and not how it runs.
LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # A server that listens on every address is reached at this one.
POLL_SECONDS = 0.05
QUIET_SECONDS = 1.0  # A shorter wait is not worth a word.


class WatchedRemote(Remote):
    """Until an answer begins, it shows what the server is doing, which may be to read a long prompt."""

    log: Path | None = None  # This is known only for a server that a command has started.

    def stream(self, path: str, body: JsonObject) -> Iterator[JsonObject]:
        with ExitStack() as waiting:
            waiting.enter_context(showing("waiting for the first token", self.log, after=QUIET_SECONDS))
            for chunk in super().stream(path, body):
                deltas = [choice["delta"] for choice in chunk["choices"]]
                if chunk.get("usage") or any(one.get("content") or one.get("reasoning_content") for one in deltas):
                    waiting.close()
                yield chunk


@dataclass(frozen=True)
class ModelServer:
    remote: WatchedRemote
    model: str  # This is a name by which the server knows it.
    is_new: bool = False  # Whether this command has started it.
    kv_cache_dir: str | None = None  # This is known only for a new one.

    @property
    def url(self) -> str:
        return url_of(self.remote.host, self.remote.port)

    def card(self) -> JsonObject:
        return dict(self.remote.get(card_path(self.model)))

    def load(self) -> None:
        if (task := self.card().get("task", "generate")) != "generate":
            raise EngineError(f"{self.model} is a model to {task} with, and cannot chat; `vsgl list` shows the others")
        with showing(f"loading {self.model}", self.remote.log, after=POLL_SECONDS):
            status, body = self.remote.call("/tokenize", {"model": self.model, "prompt": "a"})
        if status != 200:
            raise refusal(body)


@contextmanager
def server_with(model: str, options: ServeOptions, defaults: JsonObject) -> Iterator[ModelServer]:
    """A new server gets `defaults` for the flags that the user has left out. It stays while any command uses it."""
    if not model.strip():
        raise InvalidRequestError("the model's name is empty; `vsgl list` shows the models on this machine")
    if is_path(model, by_name(find_stored_models())):
        model = os.path.abspath(os.path.expanduser(model))  # To a server, a relative path may be another model.
    with ExitStack() as resources:
        with showing("looking for a server", after=QUIET_SECONDS), _turn():
            server = _find(model, options, resources)
        server = server or _provide(model, options, defaults, resources)
        if not server.is_new:
            say(f"using the server at {server.url}")
            if flags := sorted({flag.partition("=")[0] for flag in _own_flags(options)}):
                warn(f"it has its own settings in place of {', '.join(flags)}; to start another server, give --port 0")
        yield server


def _turn() -> BaseFileLock:
    """Commands take turns to find or start a server, so that two that begin together do not start two."""
    return FileLock(user_folder() / "serve.lock")


def _provide(model: str, options: ServeOptions, defaults: JsonObject, resources: ExitStack) -> ModelServer:
    """After a download, a server that lacked the model may have it, or another command may have started one."""
    listen(options.config.host, 0).close()  # Another machine's address is refused before the download.
    say(f"getting {model} ready")
    wanted = replace(options, flags=defaults | options.flags)
    name, kv_cache_dir = _download(model, wanted)
    # The user's flags were meant for this model. With none, the server offers all, so that other commands can share it.
    stored = by_name([one for one in find_stored_models() if not one.problem])
    offers_all = not _own_flags(options) and plain_name(model) in stored
    with _turn():
        if found := _find(model, options, resources):
            return found
        remote = _start([] if offers_all else [model], wanted, resources)
    return ModelServer(remote, name, is_new=True, kv_cache_dir=kv_cache_dir)


def _find(model: str, options: ServeOptions, resources: ExitStack) -> ModelServer | None:
    """The lock is taken before the server is asked, so that it cannot stop in between."""
    if not (port := options.config.port):
        return None
    if not options.flags.keys() & {"host", "port"} and _is_another_users(port):
        return None
    remote = _remote(options, port)
    lock = UsersLock(remote.host, port)
    with ExitStack() as held:
        if lock.has_server:
            lock.hold(held)
        with suppress(EngineUnavailableError):
            match remote.call(card_path(model)):
                case 200, {"owned_by": "vsgl", "id": str(name)}:
                    remote.log = lock.log if lock.has_server else None
                    resources.enter_context(held.pop_all())
                    return ModelServer(remote, name)
                case 401, {"error": {"code": 401}} as body:
                    way_out = "or to start another server, give --port 0"
                    raise EngineError(f"at {url_of(remote.host, port)}, {refusal(body)}, {way_out}")
    return None


def _is_another_users(port: int) -> bool:
    """Anyone on the machine can listen on the usual port, and would get the key and the prompts."""
    with suppress(psutil.Error):  # On macOS only root may ask.
        listening = [one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN]
        pids = [one.pid for one in listening if one.laddr and one.laddr.port == port]
        return any(pid is None or psutil.Process(pid).uids().real != os.getuid() for pid in pids)
    return False


def _download(model: str, options: ServeOptions) -> tuple[str, str | None]:
    """Returns the name and the disk cache that the model will have. One that cannot run is refused here."""
    start_logging(options.config.log_level)
    catalog = options.catalog([model])
    catalog.download_missing()
    log_output.flush()
    (entry,) = catalog.scan()
    if not entry.runnable:
        raise ModelLoadError(f"cannot run {entry.name}: {entry.problem}")
    config = entry.runnable.config
    return config.default_lora or entry.name, config.kv_cache_dir


def _start(models: list[str], options: ServeOptions, resources: ExitStack) -> WatchedRemote:
    """The server has a session of its own, so the terminal's Ctrl-C and hang-up do not reach it."""
    config = options.config
    remote = _remote(options, _free_port(config.host, config.port or 0))
    lock = UsersLock(remote.host, remote.port)
    lock.hold(resources)
    remote.log = lock.log
    address = [f"--host={config.host}", f"--port={remote.port}"]
    command = [*VSGL, "serve", *models, *address, *_own_flags(options), f"--users-lock={lock.path}"]
    environment = os.environ | {API_KEY_VARIABLE: config.api_key or ""}
    url = url_of(remote.host, remote.port)
    with lock.log.open("wb") as log, showing(f"starting a server at {url}", lock.log):
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        lock.record_server(process.pid)
        while not _answers(remote):
            if process.poll() is not None:
                last_line = lock.log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise EngineError(f"the server did not start: {last_line.rpartition('error: ')[2]} (see {lock.log})")
            time.sleep(POLL_SECONDS)
    return remote


def _answers(remote: Remote) -> bool:
    with suppress(EngineUnavailableError):
        return remote.call("/health")[0] == 200
    return False


def _free_port(host: str, wanted: int) -> int:
    try:
        listener = listen(host, wanted)
    except EngineError:
        listener = listen(host, 0)
        say(f"port {wanted} is taken by a server that lacks this model or is not yours, so another is used")
    with closing(listener):
        return int(listener.getsockname()[1])


def _own_flags(options: ServeOptions) -> list[str]:
    """The flags that say how a server is to run, as `vsgl serve` takes them. The API key is never among them."""
    flags = []
    for name, value in options.flags.items():
        if name not in ADDRESS_SETTINGS and value is not None:
            flag = flags_of(name)[0]
            values = value if isinstance(value, list) else [value]
            flags += [flag if one is True else f"{flag}={one}" for one in values]
    if options.models_file:
        flags.append(f"--config={options.models_file}")
    if options.keep_alive != read_duration(KEEP_ALIVE):
        flags.append(f"--keep-alive={options.keep_alive}")
    if math.isfinite(options.memory_bytes):
        flags.append(f"--memory-gb={options.memory_bytes / 1e9}")
    return flags


def _remote(options: ServeOptions, port: int) -> WatchedRemote:
    host = options.config.host
    return WatchedRemote(LOOPBACKS.get(host, host), port, options.config.api_key)
