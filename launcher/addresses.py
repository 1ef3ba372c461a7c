"""Claiming an engine's ports and its endpoint before any process starts, so that one in use is refused at once."""

import errno
import ipaddress
import os
import socket
from contextlib import ExitStack
from pathlib import Path

import filelock

from vsgl.launcher.keeper import Keeper
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.validation import require_key, split_address
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.endpoint_lock import endpoint_lock


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise EngineError(f"cannot listen on {host}:{port}: {reason}; choose another --host or {flag}") from None


def listen_for_http(config: EngineConfig, port: int) -> socket.socket:
    listener = listen(config.host, port)
    if not (config.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        log.warning("--host %s is open to the network, and anyone there can use it; set --api-key", config.host)
    return listener


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def claim_endpoint(endpoint: str, key: str | None, resources: ExitStack, keeper: Keeper) -> None:
    """Make sure that the tokenizer process will be able to bind the endpoint."""
    if endpoint.startswith("ipc://"):
        _claim_path(endpoint, resources, keeper)
        return
    if not endpoint.startswith("tcp://"):
        raise InvalidRequestError(f"endpoint must be ipc://PATH or tcp://HOST:PORT; got {endpoint!r}")
    host, port = split_address(endpoint.removeprefix("tcp://"), "--endpoint")
    require_key(host, key, "--endpoint")
    listen(host, port, "--endpoint").close()
    _lock(endpoint, resources, keeper)  # The port is free again until the tokenizer process binds it.


def check_node_ports(host: str, first_port: int) -> None:
    """Check that node 0's three ports are free, and that other hosts can reach them."""
    for port in range(first_port, first_port + 3):
        with listen(host, port, "--dist-init-addr") as listener:
            resolved = listener.getsockname()[0]
    # Debian resolves a host's own name to a loopback address.
    if resolved.startswith("127.") and host not in (resolved, "localhost"):
        raise InvalidRequestError(
            f"{host} is {resolved} here, which no other host can reach; give --dist-init-addr as IP:PORT"
        )


def _claim_path(endpoint: str, resources: ExitStack, keeper: Keeper) -> None:
    """ZMQ would silently take a path from a live engine, so only the lock keeps two engines apart."""
    path = Path(endpoint.removeprefix("ipc://"))
    if path.exists() and not path.is_socket():
        raise EngineError(f"cannot listen at {endpoint}: that would replace a file")
    if not path.parent.is_dir():  # filelock would make the folder.
        raise EngineError(f"cannot listen at {endpoint}: {os.strerror(errno.ENOENT)}")
    keeper.keep_folder(path.parent)
    _lock(endpoint, resources, keeper)
    resources.callback(path.unlink, missing_ok=True)


def _lock(endpoint: str, resources: ExitStack, keeper: Keeper) -> None:
    lock = endpoint_lock(endpoint)
    try:
        resources.enter_context(lock)
    except filelock.Timeout:
        raise EngineError(f"another engine is using {endpoint}; choose another --endpoint") from None
    except OSError as error:
        raise EngineError(f"cannot listen at {endpoint}: {error.strerror}") from None

    def lock_again() -> None:
        lock.release()
        lock.acquire()

    keeper.keep(Path(lock.lock_file), lock_again)
