"""The client's side of embeddings and scores: one call carries many inputs, and gets a reply for each."""

import contextlib
import struct
import time
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future, InvalidStateError
from numbers import Integral
from typing import Any, cast

from vsgl.client.connection import Connection
from vsgl.protocol.calls import MAX_INPUTS, Embed, Pooled, Reply, Rerank
from vsgl.protocol.errors import Failure, InvalidRequestError, TimeoutError
from vsgl.protocol.limits import MAX_INTEGERS
from vsgl.protocol.validation import abbreviate

MOST_TOKENS_PER_CHARACTER = 4  # A character has four bytes at most, and a token has at least one.
MOST_ADDED_TOKENS = 4  # A tokenizer may put a few special tokens around a text.


def start_pooling(connection: Connection, call: Embed | Rerank) -> Future[list[Pooled]]:
    """Send a call. The future gives the replies in the order of the inputs, and cancelling it aborts the request."""
    future: Future[list[Pooled]] = Future()
    replies: list[Pooled] = []

    def collect(reply: Reply) -> None:
        with contextlib.suppress(InvalidStateError):  # The future has been cancelled.
            if isinstance(reply, Failure):
                future.set_exception(reply.exception())
                return
            replies.append(cast(Pooled, reply))
            if replies[-1].finished:
                future.set_result(sorted(replies, key=lambda one: one.index))

    call_id = connection.call(call, collect)
    future.add_done_callback(lambda _: connection.cancel(call_id) if future.cancelled() else None)
    return future


def floats_of(reply: Pooled) -> list[float]:
    return list(struct.unpack(f"<{len(reply.values) // 4}f", reply.values))


def run_embed(connection: Connection, given: Any, dimensions: int | None, timeout: float | None) -> Any:
    """`Client.embed`. A list that is too much for one call takes several, one after another."""
    if not isinstance(given, Iterable) or isinstance(given, bytes | dict):
        raise InvalidRequestError(f"input must be a text, token ids, or a list of either; got {abbreviate(given)}")
    inputs = [given] if isinstance(given, str) else list(given)
    if is_ids := bool(inputs) and isinstance(inputs[0], Integral):
        inputs = [inputs]
    vectors: list[list[float]] = []
    started = time.monotonic()
    for part in _parts(inputs):
        left = timeout - (time.monotonic() - started) if timeout and vectors else timeout
        if vectors and left is not None and left <= 0:
            raise TimeoutError(f"the request did not finish within its timeout of {timeout:g} s")
        future = start_pooling(connection, Embed(part, dimensions, left, first_index=len(vectors)))
        try:
            vectors += map(floats_of, future.result())
        finally:
            future.cancel()  # After a Ctrl-C, this stops the work.
    return vectors[0] if is_ids or isinstance(given, str) else vectors


def _parts(inputs: list[Any]) -> Iterator[list[Any]]:
    """Runs of the inputs, each within a call's limits whatever the tokenizer makes of it."""
    part: list[Any] = []
    tokens = 0
    for one in inputs:
        # The engine refuses an input that is neither text nor ids, as it must for any client.
        most = MOST_TOKENS_PER_CHARACTER * len(one) + MOST_ADDED_TOKENS if isinstance(one, Sized) else 0
        if part and (len(part) == MAX_INPUTS or tokens + most > MAX_INTEGERS):
            yield part
            part = []
            tokens = 0
        part.append(one)
        tokens += most
    if part:
        yield part
