"""Channels between the engine's processes.

On one host they run one way: an `Inbox` binds, and any number of `Outbox`es connect. Between hosts only node 0
listens, so a `Hub` there talks both ways with a `Spoke` on each of the others.
"""

import secrets
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast

import zmq

from vsgl.protocol import network
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.errors import InvalidRequestError

Message = TypeVar("Message")
Sent = TypeVar("Sent")
LINGER_MS = 500  # Time for last words to leave a process that is ending.


def has_message(socket: zmq.Socket[bytes]) -> bool:
    """`poll(0)`, but with no Poller to build each time."""
    return bool(cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN.value)


class Reader(Generic[Message]):
    socket: zmq.Socket[bytes]
    kinds: Any

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None if `timeout` seconds pass first."""
        if timeout is not None and not (self.socket.poll(int(timeout * 1000)) if timeout else has_message(self.socket)):
            return None
        return cast(Message, decode(self.socket.recv(), self.kinds))

    def drain(self, timeout: float | None = 0) -> list[Message]:
        """Every message that is there, after waiting up to `timeout` seconds for the first."""
        messages = []
        while (message := self.receive(timeout)) is not None:
            messages.append(message)
            timeout = 0
        return messages

    def close(self) -> None:
        self.socket.close(linger=0)


class Inbox(Reader[Message]):
    def __init__(self, address: str, kinds: Any) -> None:
        self.kinds, self.socket = kinds, zmq.Context.instance().socket(zmq.PULL)
        self.socket.bind(address)


class Outbox(Generic[Message]):
    def __init__(self, address: str) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        # A send must never block on a peer that has died. The limit on open requests bounds what is queued.
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.setsockopt(zmq.LINGER, LINGER_MS)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 20)
        self.socket.connect(address)

    def send(self, message: Message) -> None:
        self.socket.send(encode(message))

    def close(self) -> None:
        self.socket.close(linger=0)


class Hub(Generic[Message, Sent]):
    def __init__(self, address: str, key: str | None, kinds: Any) -> None:
        self.kinds, self.socket = kinds, network.listening_socket(address, key)
        self.socket.setsockopt(zmq.LINGER, LINGER_MS)
        self.socket.setsockopt(zmq.ROUTER_HANDOVER, 1)  # A peer comes back on a new connection after a cut.
        self.socket.setsockopt(zmq.MAXMSGSIZE, 2**16)
        network.bind(self.socket, address)

    def drain(self, timeout: float = 0) -> list[tuple[bytes, Message]]:
        """Each message with its peer's name."""
        messages = []
        self.socket.poll(int(timeout * 1000))
        while has_message(self.socket):
            peer, *_, data = self.socket.recv_multipart()
            with suppress(InvalidRequestError):  # With no key, any program on this host can connect.
                messages.append((peer, decode(data, self.kinds)))
        return messages

    def send(self, peer: bytes, message: Sent) -> None:
        """Dropped if the peer has gone."""
        self.socket.send_multipart([peer, encode(message)])

    def close(self) -> None:
        network.close(self.socket)


class Spoke(Reader[Message], Generic[Message, Sent]):
    def __init__(self, address: str, key: str | None, kinds: Any, name: bytes | None = None) -> None:
        self.kinds, self.socket = kinds, zmq.Context.instance().socket(zmq.DEALER)
        self.socket.setsockopt(zmq.ROUTING_ID, name or secrets.token_hex(8).encode())
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.SNDHWM, 4)
        # TCP alone would take minutes to try a cut link again.
        for option, milliseconds in (
            (zmq.HEARTBEAT_IVL, 1000),
            (zmq.HEARTBEAT_TIMEOUT, 6000),
            (zmq.CONNECT_TIMEOUT, 3000),
        ):
            self.socket.setsockopt(option, milliseconds)
        # Not IMMEDIATE, with which a hub's last words are dropped if it closes before they are read.
        self._handshakes: zmq.Socket[bytes] = self.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        network.connect(self.socket, address, key)

    def connects_within(self, seconds: float) -> bool:
        return bool(self._handshakes.poll(int(seconds * 1000)))

    def send(self, message: Sent) -> None:
        """Dropped if several are waiting for the hub already."""
        with suppress(zmq.Again):
            self.socket.send(encode(message), zmq.DONTWAIT)
