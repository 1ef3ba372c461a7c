"""Claiming the HTTP port and the ZMQ endpoint, so that a clash is refused before the model loads."""

import fcntl
import os
import socket
from contextlib import ExitStack
from pathlib import Path

from vsgl.protocol.addresses import split_address
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.network import require_key


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise EngineError(f"cannot listen on {host}:{port}: {reason}; choose another --host or {flag}") from None


def claim_endpoint(endpoint: str, key: str | None, held: ExitStack) -> None:
    if endpoint.startswith("ipc://"):
        _claim_path(Path(endpoint.removeprefix("ipc://")), held)
        return
    if not endpoint.startswith("tcp://"):
        raise InvalidRequestError(f"endpoint must be ipc://PATH or tcp://HOST:PORT; got {endpoint!r}")
    host, port = split_address(endpoint.removeprefix("tcp://"), "--endpoint")
    require_key(host, key, "--endpoint")
    listen(host, port, "--endpoint").close()


def check_node_ports(host: str, first: int) -> None:
    for port in range(first, first + 3):
        with listen(host, port, "--dist-init-addr") as listener:
            found = listener.getsockname()[0]
    if found.startswith("127.") and host not in (found, "localhost"):  # Debian maps a host's own name so.
        raise InvalidRequestError(
            f"{host} is {found} here, which no other host can reach; give --dist-init-addr as IP:PORT"
        )


def _claim_path(path: Path, held: ExitStack) -> None:
    """ZMQ would take a live path from its owner without a word. The lock ends with its process, however that ends."""
    if path.exists() and not path.is_socket():
        raise EngineError(f"cannot listen at ipc://{path}: that would replace a file")
    lock_path = Path(f"{path}.lock")
    try:
        lock = held.enter_context(lock_path.open("a"))
    except OSError as error:
        raise EngineError(f"cannot listen at ipc://{path}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock_path.stat()  # If its last owner removed the file just now, a third engine could lock a new one.
    except OSError:
        raise EngineError(f"another engine is using ipc://{path}; choose another --endpoint") from None
    held.callback(lock_path.unlink, missing_ok=True)
    held.callback(path.unlink, missing_ok=True)
