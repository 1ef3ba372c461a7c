"""The socket that clients connect to. It never blocks on a client, and it notices those that have gone."""

import asyncio
from collections import deque
from collections.abc import Iterable
from functools import partial

import zmq
import zmq.asyncio

from vsgl.protocol import tcp
from vsgl.protocol.calls import Call, Done, Reply
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.errors import Failure, InvalidRequestError
from vsgl.protocol.limits import LARGE_BYTES, MAX_MESSAGE_BYTES, parse_msgpack
from vsgl.protocol.transport import LINGER_MS, bind_again_if_removed
from vsgl.tokenizer_proc.requests.request import Caller

MAX_UNREAD_REPLIES = 10_000  # A client that is this far behind has stopped reading.
MAX_BACKLOG = 4096  # This many more replies are kept for such a client, so that each request's last one can reach it.
MAX_CALL_ID_BYTES = 64
CALLS_PER_TURN = 64  # After this many calls other tasks get a turn, so that a flood of calls stalls no stream.


class Endpoint:
    def __init__(self, address: str, key: str | None) -> None:
        router = tcp.listening_socket(address, key)
        router.setsockopt(zmq.ROUTER_MANDATORY, 1)  # Sending to a full or departed client raises, and is not ignored.
        router.setsockopt(zmq.SNDHWM, MAX_UNREAD_REPLIES)
        router.setsockopt(zmq.RCVHWM, CALLS_PER_TURN)
        router.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        router.setsockopt(zmq.LINGER, LINGER_MS)
        # A client whose host or link has gone would otherwise keep its requests for as long as TCP waits.
        router.setsockopt(zmq.TCP_MAXRT, 30_000)
        tcp.bind(router, address)
        self.socket = router
        self.address = address
        # Only receiving goes through asyncio. Sending never blocks, so it skips the cost of a future for each token.
        self._async_socket = zmq.asyncio.Socket.from_socket(router)
        self._recheck_due = False
        self.received = 0
        self.backlogs: dict[bytes, deque[list[bytes]]] = {}  # By client, the replies that ZMQ had no room for.
        self.lost_clients: asyncio.Queue[bytes] = asyncio.Queue()  # These have gone, or have stopped reading.

    async def receive(self) -> tuple[Caller, Call, int]:
        """The next valid call, with its size in bytes. One that is not valid is answered here."""
        while True:
            self.received += 1
            if self.received % CALLS_PER_TURN == 0:
                await asyncio.sleep(0)
            frames = await self._async_socket.recv_multipart()
            if len(frames) != 3 or len(frames[1]) > MAX_CALL_ID_BYTES:
                continue  # There is no call id to answer to.
            client, call_id, data = frames
            caller = Caller(client, call_id)
            try:
                # Later calls wait for a large one, so that a `Cancel` never overtakes the call that it is for.
                read = partial(decode, data, Call, parse_msgpack)
                call = await asyncio.to_thread(read) if len(data) > LARGE_BYTES else read()
            except InvalidRequestError as error:
                self.send(caller, Failure.of(error))
            else:
                return caller, call, len(data)

    def send(self, caller: Caller, reply: Reply) -> None:
        backlog = self.backlogs.setdefault(caller.client, deque(maxlen=MAX_BACKLOG))
        backlog.append([caller.client, caller.call_id, encode(reply)])
        self._send_backlog(caller.client)

    def probe(self, clients: Iterable[bytes]) -> None:
        """ZMQ tells of a departure only when we send, so send each of these clients a reply to no call."""
        for client in list(self.backlogs):
            self._send_backlog(client)
        for client in set(clients) - self.backlogs.keys():
            self.send(Caller(client, b""), Done())

    def bind_again_if_removed(self) -> None:
        bind_again_if_removed(self.socket, self.address)
        self._recheck()

    def close(self) -> None:
        """Call this after the event loop has ended."""
        tcp.close(self.socket)

    def _send_backlog(self, client: bytes) -> None:
        if not self._recheck_due:
            self._recheck_due = True
            asyncio.get_running_loop().call_soon(self._recheck)
        backlog = self.backlogs[client]
        try:
            while backlog:
                self.socket.send_multipart(backlog[0], zmq.DONTWAIT)
                backlog.popleft()
        except zmq.ZMQError as error:
            self.lost_clients.put_nowait(client)
            if error.errno == zmq.EAGAIN:  # The client is still there, and may yet read its backlog.
                return
        del self.backlogs[client]

    def _recheck(self) -> None:
        """A send or a bind can use up the signal of a call. Reading EVENTS makes zmq.asyncio look for one."""
        self._recheck_due = False
        self._async_socket.get(zmq.EVENTS)
