"""The socket that clients connect to. It never blocks on a client, and notices those that have gone."""

from collections import deque
from collections.abc import Iterable, Iterator

import zmq

from vsgl.protocol import network
from vsgl.protocol.calls import MAX_MESSAGE_BYTES, Call, Done, Reply
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.errors import Failure, InvalidRequestError
from vsgl.protocol.transport import LINGER_MS, has_message
from vsgl.tokenizer_proc.links import Caller

UNREAD_REPLIES = 10_000  # A client that is this far behind has stopped reading.
BACKLOG = 4096  # Replies kept for such a client beyond that: room for the last of each request.
MAX_CALL_ID_BYTES = 64
CALLS_AT_A_TIME = 64  # So that a flood of calls does not stall the streams.


class Endpoint:
    def __init__(self, address: str, key: str | None) -> None:
        self.socket = network.listening_socket(address, key)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # Raise for a full or departed client; do not drop silently.
        self.socket.setsockopt(zmq.SNDHWM, UNREAD_REPLIES)
        self.socket.setsockopt(zmq.RCVHWM, CALLS_AT_A_TIME)
        self.socket.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self.socket.setsockopt(zmq.LINGER, LINGER_MS)
        # A client whose host or link has gone would otherwise keep its requests for as long as TCP waits.
        self.socket.setsockopt(zmq.TCP_MAXRT, 30_000)
        network.bind(self.socket, address)
        self.backlogs: dict[bytes, deque[list[bytes]]] = {}
        self.lost: set[bytes] = set()  # Clients whose requests should be aborted.

    def receive(self) -> Iterator[tuple[Caller, Call, int]]:
        """The calls that are waiting, each with its size in bytes."""
        for _ in range(CALLS_AT_A_TIME):
            if not has_message(self.socket):
                return
            frames = self.socket.recv_multipart()
            if len(frames) != 3 or len(frames[1]) > MAX_CALL_ID_BYTES:
                continue  # There is no call id to answer to.
            caller = Caller(frames[0], frames[1])
            try:
                call = decode(frames[2], Call)
            except InvalidRequestError as error:
                self.send(caller, Failure.of(error))
            else:
                yield caller, call, len(frames[2])

    def send(self, caller: Caller, reply: Reply) -> None:
        backlog = self.backlogs.setdefault(caller.client, deque(maxlen=BACKLOG))
        backlog.append([caller.client, caller.call, encode(reply)])
        self._send_backlog(caller.client)

    def check(self, clients: Iterable[bytes]) -> None:
        """A departure shows only on sending, so send these clients a reply to no call."""
        for client in list(self.backlogs):
            self._send_backlog(client)
        for client in set(clients) - self.backlogs.keys():
            self.send(Caller(client, b""), Done())

    def _send_backlog(self, client: bytes) -> None:
        backlog = self.backlogs[client]
        try:
            while backlog:
                self.socket.send_multipart(backlog[0], zmq.DONTWAIT)
                backlog.popleft()
        except zmq.ZMQError as error:
            self.lost.add(client)
            if error.errno == zmq.EAGAIN:
                return
        del self.backlogs[client]
