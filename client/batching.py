"""`generate_batch`: it keeps a window of requests open and refills it as they end, so the queue never overflows."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from tqdm import tqdm

from vsgl.client.connection import Connection
from vsgl.protocol.calls import Generate, Reply, is_final
from vsgl.protocol.errors import EngineError, Failure, QueueFullError, TimeoutError
from vsgl.protocol.outputs import RequestOutput, join

RETRY_SECONDS = 0.25

Result = RequestOutput | EngineError


def run_batch(
    connection: Connection, requests: list[Generate], window: int, *, progress: bool, return_exceptions: bool
) -> list[Result]:
    """Run the requests, with at most `window` choices open at once."""
    largest_n = max((request.params.n for request in requests), default=1)
    max_open = max(1, window // largest_n)
    unsent = deque(enumerate(requests))
    results: dict[int, Result] = {}
    running = OpenRequests(connection)
    bar = tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not progress)
    try:
        while len(results) < len(requests):
            while unsent and len(running.requests) < max_open:
                running.add(*unsent.popleft())
            index, result = running.next_result()
            if isinstance(result, EngineError) and not return_exceptions:
                raise type(result)(f"prompt {index}: {result}")
            results[index] = result
            bar.update()
    finally:
        bar.close()
        running.cancel()
    return [results[index] for index in range(len(requests))]


class OpenRequests:
    """The requests in the window. One that finds the queue full is sent again and again, until its timeout."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.requests: dict[int, Generate] = {}
        self.started_at: dict[int, float] = {}
        self.call_ids: dict[int, bytes] = {}
        self.deltas: dict[int, list[RequestOutput]] = {}
        self.retries: deque[tuple[float, int]] = deque()  # When to send which request again, the earliest first.
        self.replies: SimpleQueue[tuple[int, Reply]] = SimpleQueue()

    def add(self, index: int, request: Generate) -> None:
        self.requests[index] = request
        self.started_at[index] = time.monotonic()
        self._send(index, request)

    def next_result(self) -> tuple[int, Result]:
        """Wait until a request ends."""
        while True:
            index, reply = self._next_reply()
            if isinstance(reply, RequestOutput):
                self.deltas.setdefault(index, []).append(reply)
            if not is_final(reply):
                continue
            self.call_ids.pop(index, None)
            deltas = self.deltas.pop(index, [])
            result = reply.exception() if isinstance(reply, Failure) else join(deltas)
            if not isinstance(result, QueueFullError):
                del self.requests[index]
                return index, result
            self.retries.append((time.monotonic() + RETRY_SECONDS, index))

    def cancel(self) -> None:
        for call_id in self.call_ids.values():
            self.connection.cancel(call_id)

    def _next_reply(self) -> tuple[int, Reply]:
        """Wait for a reply, and meanwhile make the retries that fall due."""
        while self.retries:
            wait = self.retries[0][0] - time.monotonic()
            if wait <= 0:
                _, index = self.retries.popleft()
                self._retry(index)
                continue
            with suppress(Empty):
                return self.replies.get(timeout=wait)
        return self.replies.get()

    def _retry(self, index: int) -> None:
        request = self.requests[index]
        waited = time.monotonic() - self.started_at[index]
        if request.timeout is None:
            self._send(index, request)
        elif waited < request.timeout:
            self._send(index, replace(request, timeout=request.timeout - waited))
        else:
            error = TimeoutError(f"the queue stayed full for the request's whole timeout of {request.timeout:g} s")
            self.replies.put((index, Failure.of(error)))

    def _send(self, index: int, request: Generate) -> None:
        try:
            self.call_ids[index] = self.connection.call(request, lambda reply: self.replies.put((index, reply)))
        except EngineError as error:
            self.replies.put((index, Failure.of(error)))
