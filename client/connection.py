"""A client's link to the endpoint.

A ZMQ socket may be used by only one thread, so one thread owns it. Any other thread or event loop makes a call by
queueing it and waking that thread, and gets the replies through a callback.

A reply with many logprobs can take seconds to decode, so a second thread decodes the large ones. Meanwhile the first
thread holds back that call's later replies, which keeps them in order, and goes on delivering those of other calls.
"""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from vsgl.protocol import tcp
from vsgl.protocol.calls import Call, Cancel, Reply, is_final
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.errors import EngineError, EngineUnavailableError, Failure, InvalidRequestError
from vsgl.protocol.limits import LARGE_BYTES, MAX_MESSAGE_BYTES
from vsgl.protocol.transport import has_message
from vsgl.runtime import log
from vsgl.runtime.endpoint_lock import is_claimed

CONNECT_SECONDS = 1.5  # How long a call waits for an engine to be there.
SILENCE_MS = 10_000  # An engine that answers no ZMQ heartbeat for this long counts as gone.
REOPEN_SECONDS = 0.1  # The pause after a fault, so that one that persists does not keep a CPU core busy.
CLOSED = "this client is closed"

Listener = Callable[[Reply], None]


class QueuedCall(NamedTuple):
    call_id: bytes
    data: bytes
    listener: Listener | None  # A `Cancel` has none.
    deadline: float  # The call fails if no engine is there by this time.


class Connection:
    """Every call gets exactly one final reply: the engine's, or a `Failure` if the engine is gone or a bug is met."""

    def __init__(self, endpoint: str, key: str | None) -> None:
        self.endpoint = endpoint
        self._key = key
        self._is_tcp = str(endpoint).startswith("tcp://")
        # An HTTP client gets these errors too, and a socket's path on the server would mean nothing to it.
        self._engine = f"the engine at {endpoint}" if self._is_tcp else "the engine"
        self._closed = False
        self._start()

    def call(self, message: Call, listener: Listener) -> bytes:
        """Send a message, and return its call id. `listener` gets each reply on another thread, and must not block."""
        data = encode(message)
        if len(data) > MAX_MESSAGE_BYTES:  # ZMQ would drop the message silently.
            raise InvalidRequestError(f"the request is {len(data):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}")
        if self._pid != os.getpid():  # A fork inherits no thread, and must not use its parent's sockets.
            self._start()
        call_id = b"%d" % next(self._call_ids)
        self._enqueue(call_id, data, listener)
        return call_id

    def cancel(self, call_id: bytes) -> None:
        """Abort a call's request, unless it has had its final reply."""
        if self._pid == os.getpid():
            self._enqueue(call_id, encode(Cancel()), None)

    def close(self) -> None:
        """Call this only once."""
        if self._pid != os.getpid():
            return
        with self._lock:
            self._closed = True
            self._wakeup_sender.send(b"")
        self._to_decode.put(None)
        # The garbage collector may close a dropped client on any thread, even on one of the connection's own.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, 0)
        try:
            self._open_socket()
        except (zmq.ZMQError, TypeError):
            self._context.destroy()
            raise InvalidRequestError(
                f"{self.endpoint!r} is not a ZMQ address; give ipc://PATH, tcp://HOST:PORT, or the HTTP port as port=N"
            ) from None
        self._wakeup_receiver = self._context.socket(zmq.PULL)
        self._wakeup_receiver.bind("inproc://wakeup")
        self._wakeup_sender = self._context.socket(zmq.PUSH)
        self._wakeup_sender.connect("inproc://wakeup")
        # The lock is reentrant, since the garbage collector may cancel a dropped stream's call while it is held.
        self._lock = threading.RLock()
        self._call_ids = itertools.count()
        self._queued: deque[QueuedCall] = deque()
        self._listeners: dict[bytes, Listener] = {}  # Of the calls that have been sent and have no final reply yet.
        self._to_decode: SimpleQueue[tuple[bytes, bytes] | None] = SimpleQueue()  # None ends the decoding thread.
        self._decoded: deque[tuple[bytes, Reply | Exception]] = deque()
        self._held_back: dict[bytes, list[bytes]] = {}  # For each call with a reply being decoded, its later replies.
        self._threads = [
            threading.Thread(target=self._run, name="vsgl-client", daemon=True),
            threading.Thread(target=self._run_decoder, name="vsgl-client-decoder", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def _enqueue(self, call_id: bytes, data: bytes, listener: Listener | None) -> None:
        with self._lock:
            if not self._closed:
                self._queued.append(QueuedCall(call_id, data, listener, time.monotonic() + CONNECT_SECONDS))
                self._wakeup_sender.send(b"")
            elif listener:
                listener(_unavailable(CLOSED))

    def _open_socket(self) -> None:
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.HEARTBEAT_IVL, 1000)
        self._socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, SILENCE_MS)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, f"inproc://monitor-{time.monotonic_ns()}"
        )
        tcp.connect(self._socket, self.endpoint, self._key)

    def _run(self) -> None:
        while not self._closed:
            try:
                if self._socket.closed:
                    self._open_socket()
                self._serve_until_disconnected()
                # An engine that shuts down may leave right after a large answer, which must not be lost.
                while self._held_back and not self._closed:
                    self._take_wakeup()
                lost = f"lost the connection to {self._engine}, which has stopped or is restarting"
                self._fail_open_calls(_unavailable(CLOSED if self._closed else lost))
            except Exception as error:  # If this thread ended, every caller would wait for ever.
                self._fail_all_calls(_unexpected(error))
                time.sleep(REOPEN_SECONDS)
            # Start again with a new socket, so that what the old one had queued never reaches a later engine.
            self._close_socket()
        with self._lock:
            self._fail_all_calls(_unavailable(CLOSED))
            self._close_socket()
            self._context.destroy()

    def _close_socket(self) -> None:
        with suppress(zmq.ZMQError):  # The socket is closed already if the last try to open one failed.
            self._socket.disable_monitor()
        self._monitor.close()
        self._socket.close()

    def _serve_until_disconnected(self) -> None:
        poller = zmq.Poller()
        for socket in (self._socket, self._monitor, self._wakeup_receiver):
            poller.register(socket, zmq.POLLIN)
        connected = False
        while not self._closed:
            ready = dict(poller.poll(100 if self._queued else None))
            if self._wakeup_receiver in ready:
                self._take_wakeup()
            while has_message(self._socket):
                self._receive(*self._socket.recv_multipart())
            if self._monitor in ready:
                if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    connected = True
                elif connected:  # A disconnect before then is only a failed handshake, which ZMQ tries again.
                    return
            self._send_queued(connected)

    def _send_queued(self, connected: bool) -> None:
        """While no engine is there, calls stay queued until their deadlines, and then fail."""
        while self._queued and (connected or self._queued[0].deadline < time.monotonic()):
            call_id, data, listener, _ = self._queued.popleft()
            if listener:
                self._listeners[call_id] = listener
            if call_id not in self._listeners:  # A `Cancel` is sent only if its call is still open.
                continue
            if connected:
                self._socket.send_multipart([call_id, data])
            else:
                self._fail(call_id, _unavailable(self._why_absent()))

    def _why_absent(self) -> str:
        if is_claimed(self.endpoint):
            reason = f"{self._engine} is loading or restarting; try again soon, or see its log"
        else:
            reason = f"no engine is listening at {self.endpoint}; start one with vsgl-launch"
            if self._is_tcp:  # The lock of an engine on another host cannot be seen from here.
                reason += ", wait if it is loading"
        return f"{reason}, or check the shared key" if self._is_tcp else reason

    def _receive(self, call_id: bytes, data: bytes) -> None:
        if call_id not in self._listeners:
            return
        if call_id in self._held_back:
            self._held_back[call_id].append(data)
        elif len(data) > LARGE_BYTES:
            self._held_back[call_id] = []
            self._to_decode.put((call_id, data))
        else:
            self._deliver(call_id, _decode_reply(data))

    def _run_decoder(self) -> None:
        while (large := self._to_decode.get()) and not self._closed:
            self._decoded.append((large[0], _decode_reply(large[1])))
            del large  # Otherwise its bytes would stay in memory until the next large reply.
            with self._lock:
                if not self._closed:
                    self._wakeup_sender.send(b"")

    def _take_wakeup(self) -> None:
        """Wait to be woken. Then deliver each large reply that has been decoded, and those that it held back."""
        self._wakeup_receiver.recv()
        while self._decoded:
            call_id, reply = self._decoded.popleft()
            if call_id in self._listeners:
                later = self._held_back.pop(call_id)
                self._deliver(call_id, reply)
                for data in later:
                    self._receive(call_id, data)

    def _deliver(self, call_id: bytes, reply: Reply | Exception) -> None:
        try:
            if isinstance(reply, Exception):
                raise reply
            self._listeners[call_id](reply)
        except Exception as error:  # Only this call ends, and the engine is told to stop its work.
            self._socket.send_multipart([call_id, encode(Cancel())])
            self._fail(call_id, _unexpected(error))
        else:
            if is_final(reply):
                del self._listeners[call_id]

    def _fail_all_calls(self, failure: Failure) -> None:
        """Fail the open calls, and also those that have not been sent."""
        while self._queued:
            call = self._queued.popleft()
            if call.listener:
                self._listeners[call.call_id] = call.listener
        self._fail_open_calls(failure)

    def _fail_open_calls(self, failure: Failure) -> None:
        for call_id in list(self._listeners):
            self._fail(call_id, failure)

    def _fail(self, call_id: bytes, failure: Failure) -> None:
        listener = self._listeners.pop(call_id)
        self._held_back.pop(call_id, None)
        with suppress(Exception):  # A listener that cannot even take an error must not keep it from the others.
            listener(failure)


def _decode_reply(data: bytes) -> Reply | Exception:
    try:
        reply: Reply = decode(data, Reply)
    except Exception as error:
        return error
    return reply


def _unavailable(reason: str) -> Failure:
    return Failure.of(EngineUnavailableError(reason))


def _unexpected(error: Exception) -> Failure:
    log.debug("the client's thread met an error", exc_info=error)
    return Failure.of(EngineError(f"the client failed: {error!r}"))
