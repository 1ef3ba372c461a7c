"""Channels between the engine's processes.

On one host they run one way: an `Inbox` binds, and any number of `Outbox`es connect. Between hosts only node 0
listens, so a `Hub` there talks both ways with a `Spoke` on each of the others.
"""

import asyncio
import os
import secrets
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

import zmq
import zmq.asyncio

from vsgl.protocol import tcp
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.errors import InvalidRequestError

Received = TypeVar("Received")
Sent = TypeVar("Sent")
LINGER_MS = 500  # How long a process that is ending waits for its last messages to leave.


def has_message(socket: zmq.Socket[bytes]) -> bool:
    """This is `socket.poll(0)`, without the cost of building a Poller each time."""
    return bool(cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN.value)


def bind_again_if_removed(socket: zmq.Socket[bytes], address: str) -> None:
    """A socket whose file is removed keeps its peers, but no new one can find it.

    Call this now and then. Binding fails until the launcher has put the folder back.
    """
    if address.startswith("ipc://") and not os.path.exists(address.removeprefix("ipc://")):
        with suppress(zmq.ZMQError):
            socket.bind(address)


class Receiver(Generic[Received]):
    socket: zmq.Socket[bytes]
    kinds: Any  # The class of its messages, or a union of classes.

    def receive(self, timeout: float) -> Received | None:
        """The next message, or None if `timeout` seconds pass first."""
        ready = self.socket.poll(int(timeout * 1000)) if timeout else has_message(self.socket)
        return cast(Received, decode(self.socket.recv(), self.kinds)) if ready else None

    def drain(self, timeout: float = 0) -> list[Received]:
        """Every message that is there, after waiting up to `timeout` seconds for the first."""
        messages = []
        while (message := self.receive(timeout)) is not None:
            messages.append(message)
            timeout = 0
        return messages

    async def receive_async(self) -> Received:
        await asyncio.sleep(0)  # `recv` does not suspend while messages are waiting, which would starve other tasks.
        return cast(Received, decode(await self._async_socket.recv(), self.kinds))

    @cached_property
    def _async_socket(self) -> zmq.asyncio.Socket:
        return zmq.asyncio.Socket.from_socket(self.socket)

    def close(self) -> None:
        self.socket.close(linger=0)


class Inbox(Receiver[Received]):
    def __init__(self, address: str, kinds: Any) -> None:
        self.kinds = kinds
        self.socket = zmq.Context.instance().socket(zmq.PULL)
        self.socket.bind(address)
        self.address = address

    def receive(self, timeout: float) -> Received | None:
        message = super().receive(timeout)
        if message is None and timeout:  # The silence may be that of a sender that cannot find this socket.
            self.bind_again_if_removed()
        return message

    def bind_again_if_removed(self) -> None:
        bind_again_if_removed(self.socket, self.address)
        if "_async_socket" in vars(self):  # A bind can use up the signal of a message, so make zmq.asyncio look.
            self._async_socket.get(zmq.EVENTS)


class Outbox(Generic[Sent]):
    def __init__(self, address: str | None = None) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        if address:
            self.connect(address)

    def connect(self, address: str) -> None:
        """Send to this address from now on. Whatever was still queued for an earlier one is dropped."""
        self.close()
        self.socket = zmq.Context.instance().socket(zmq.PUSH)
        # A send must never block on a peer that has died. The limit on open requests bounds what is queued.
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.setsockopt(zmq.LINGER, LINGER_MS)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 20)
        self.socket.connect(address)

    def send(self, message: Sent) -> None:
        self.socket.send(encode(message))

    def close(self) -> None:
        self.socket.close(linger=0)


class Hub(Generic[Received, Sent]):
    def __init__(self, address: str, key: str | None, kinds: Any) -> None:
        self.kinds = kinds
        self.socket = tcp.listening_socket(address, key)
        self.socket.setsockopt(zmq.LINGER, LINGER_MS)
        self.socket.setsockopt(zmq.ROUTER_HANDOVER, 1)  # After a cut, a peer comes back on a new connection.
        self.socket.setsockopt(zmq.MAXMSGSIZE, 2**16)
        tcp.bind(self.socket, address)

    def drain(self, timeout: float = 0) -> list[tuple[bytes, Received]]:
        """Every message that is there, each with the name of the peer that sent it."""
        messages = []
        self.socket.poll(int(timeout * 1000))
        while has_message(self.socket):
            peer, *_, data = self.socket.recv_multipart()
            with suppress(InvalidRequestError):  # With no shared key, any program on this host can send anything.
                messages.append((peer, decode(data, self.kinds)))
        return messages

    def send(self, peer: bytes, message: Sent) -> None:
        """The message is dropped if the peer has gone."""
        self.socket.send_multipart([peer, encode(message)])

    def close(self) -> None:
        tcp.close(self.socket)


class Spoke(Receiver[Received], Generic[Received, Sent]):
    def __init__(self, address: str, key: str | None, kinds: Any, name: bytes | None = None) -> None:
        self.kinds = kinds
        # IMMEDIATE stays off. With it, a hub's last messages are dropped if the hub closes before they are read.
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.setsockopt(zmq.ROUTING_ID, name or secrets.token_hex(8).encode())
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.SNDHWM, 4)
        # Without these three, TCP would take minutes to notice a cut link and try it again.
        self.socket.setsockopt(zmq.HEARTBEAT_IVL, 1000)
        self.socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 6000)
        self.socket.setsockopt(zmq.CONNECT_TIMEOUT, 3000)
        self._handshakes: zmq.Socket[bytes] = self.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        tcp.connect(self.socket, address, key)

    def connects_within(self, seconds: float) -> bool:
        return bool(self._handshakes.poll(int(seconds * 1000)))

    def send(self, message: Sent) -> None:
        """The message is dropped if several are already waiting for the hub."""
        with suppress(zmq.Again):
            self.socket.send(encode(message), zmq.DONTWAIT)
