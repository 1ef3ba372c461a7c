"""Where the sockets are."""

import os
import stat
from pathlib import Path

from vsgl.protocol.errors import EngineError, InvalidRequestError


def user_folder() -> Path:
    """A folder that only this user can open.

    It ignores TMPDIR: clients must find it whatever their environment, and a socket's path is at most 103 bytes.
    """
    folder = Path(f"/tmp/vsgl-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise EngineError(f"{folder} must be a folder that only you can open; remove it and try again")
    return folder


def port_endpoint(port: int) -> str:
    """The ZMQ endpoint of the server whose HTTP port this is."""
    return f"ipc://{user_folder()}/{port}.sock"


def split_address(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or ":" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InvalidRequestError(
            f"{flag} must have the form HOST:PORT, with a name or an IPv4 address; got {address!r}"
        )
    return host, int(port)
