"""One-way channels between the engine's processes. The reader binds, and any number of writers connect."""

from typing import Any, Generic, TypeVar, cast

import zmq

from vsgl.protocol.codec import decode, encode

Message = TypeVar("Message")
LINGER_MS = 500  # Time for last words to leave a process that is ending.


def has_message(socket: zmq.Socket[bytes]) -> bool:
    """`poll(0)`, but with no Poller to build each time."""
    return bool(cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN.value)


class Inbox(Generic[Message]):
    def __init__(self, address: str, kinds: Any) -> None:
        self.kinds = kinds
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self.socket.bind(address)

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
