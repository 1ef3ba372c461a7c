"""Deadlines for an HTTP client to send its headers and to read its answer, and a cap on connections.

Every connection is an open file in the launcher's process. If they took all that the system allows, the supervisor
could not start a new worker.
"""

import asyncio
import fcntl
import resource
import socket
import struct
import termios
from contextlib import suppress
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from vsgl.api.http.errors import openai_error_response
from vsgl.protocol.errors import QueueFullError
from vsgl.runtime import log

HEADER_SECONDS = 10.0
READ_SECONDS = 60.0  # A client that takes no byte of its answer for this long is dropped.
READ_CHECKS = 12  # How often in that time a connection is looked at.
MAX_CONNECTIONS = 4096
RESERVED_FILES = 256  # These are left for the supervisor, or half of all if the limit is low.


class Connections:
    """One server's connections. uvicorn calls `accept` for each new one."""

    def __init__(self) -> None:
        self.open: set[Connection] = set()
        # These wait for a request, and the longest waiting comes first. Each has the timer that will close it.
        self.deadlines: dict[Connection, asyncio.TimerHandle] = {}

    def accept(self, **arguments: Any) -> "Connection":
        return Connection(self, **arguments)

    def make_room(self) -> bool:
        """At the cap, close the connection that has been idle longest. Returns whether a new one may stay."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self.open) < min(MAX_CONNECTIONS, max(files - RESERVED_FILES, files // 2)):
            return True
        idle = next((connection for connection in self.deadlines if connection.is_idle), None)
        if idle:
            self.remove(idle)
            idle.transport.close()
        return idle is not None

    def expect_request(self, connection: "Connection") -> None:
        self._cancel_deadline(connection)
        self.deadlines[connection] = asyncio.get_running_loop().call_later(HEADER_SECONDS, self._expire, connection)

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self._cancel_deadline(connection)

    def _expire(self, connection: "Connection") -> None:
        del self.deadlines[connection]
        if not connection.has_request:
            connection.transport.close()

    def _cancel_deadline(self, connection: "Connection") -> None:
        if timer := self.deadlines.pop(connection, None):
            timer.cancel()


class WatchedTransport:
    """A transport that drops its client if that stops reading. To the app this is a disconnect like any other."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._socket = transport.get_extra_info("socket")
        self._written = 0
        self._check_later(taken=0, stalled_checks=0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._written += len(data)
        self._transport.write(data)

    def stop_watching(self) -> None:
        self._timer.cancel()

    def _check_later(self, taken: int, stalled_checks: int) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(READ_SECONDS / READ_CHECKS, self._check, taken, stalled_checks)

    def _check(self, taken_before: int, stalled_checks: int) -> None:
        waiting = self._transport.get_write_buffer_size()
        # Linux holds megabytes for a socket, so a slow reader's progress shows only there. macOS has no such call.
        with suppress(OSError):
            waiting += struct.unpack("i", fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4)))[0]
        taken = self._written - waiting
        stalled_checks = stalled_checks + 1 if waiting and taken == taken_before else 0
        if stalled_checks < READ_CHECKS:
            self._check_later(taken, stalled_checks)
            return
        log.warning("dropped an HTTP client that has read nothing of its answer for %g s", READ_SECONDS)
        # With no lingering, the system frees what it holds too, and the client sees a reset and not a normal end.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._transport.abort()


class Connection(H11Protocol):
    def __init__(self, siblings: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.siblings = siblings

    @property
    def has_request(self) -> bool:
        """Whether a request's headers have come, and its response is not complete."""
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def is_idle(self) -> bool:
        return not self.has_request and not self.transport.get_write_buffer_size()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.watched = WatchedTransport(transport)
        super().connection_made(cast(asyncio.Transport, self.watched))
        if self.siblings.make_room():
            self.siblings.open.add(self)
            self.siblings.expect_request(self)
        else:
            transport.write(_refusal())
            transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.siblings.expect_request(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.watched.stop_watching()
        self.siblings.remove(self)


def _refusal() -> bytes:
    body = bytes(openai_error_response("the server has too many connections; try again", QueueFullError.status).body)
    headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close" % len(body)
    return b"HTTP/1.1 429 Too Many Requests\r\n%b\r\n\r\n%b" % (headers, body)
