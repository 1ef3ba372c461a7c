"""The client's side of embeddings and scores: one call carries many inputs, and gets a reply for each."""

import contextlib
import struct
import time
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

from vsgl.client.connection import Connection
from vsgl.protocol.calls import MAX_INPUTS, Embed, Pooled, Reply, Rerank
from vsgl.protocol.errors import Failure, InvalidRequestError, TimeoutError
from vsgl.protocol.limits import MAX_INTEGERS
from vsgl.protocol.validation import abbreviate

MOST_TOKENS_PER_CHARACTER = 4  # A character has four bytes at most, and a token has at least one.
MOST_ADDED_TOKENS = 4  # A tokenizer may put a few special tokens around a text.
MOST_PROMPT_TOKENS = 512  # A decoder that reranks reads each document inside a prompt.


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


def run_embed(connection: Connection, given: Any, dimensions: int | None, truncate: bool, timeout: float | None) -> Any:
    """`Client.embed`."""
    if not isinstance(given, Iterable) or isinstance(given, bytes | dict):
        raise InvalidRequestError(f"input must be a text, token ids, or a list of either; got {abbreviate(given)}")
    inputs = [given] if isinstance(given, str) else list(given)
    if is_ids := bool(inputs) and isinstance(inputs[0], Integral):
        inputs = [inputs]
    calls = (Embed(part, dimensions, truncate=truncate) for part in _parts(inputs, MOST_ADDED_TOKENS))
    vectors = _run_in_turn(connection, calls, timeout)
    return vectors[0] if is_ids or isinstance(given, str) else vectors


def run_rerank(
    connection: Connection, query: str, documents: Any, instruction: str | None, truncate: bool, timeout: float | None
) -> list[float]:
    """`Client.rerank`."""
    if not isinstance(documents, Iterable) or isinstance(documents, str | bytes | dict):
        raise InvalidRequestError(f"documents must be a list of texts; got {abbreviate(documents)}")
    added = _most_tokens(query) + _most_tokens(instruction) + MOST_PROMPT_TOKENS
    calls = (Rerank(query, part, instruction, truncate=truncate) for part in _parts(documents, added))
    return [score for (score,) in _run_in_turn(connection, calls, timeout)]


def _run_in_turn(connection: Connection, calls: Iterable[Embed | Rerank], timeout: float | None) -> list[list[float]]:
    """A list that is too much for one call takes several, one after another. The timeout is for all of them."""
    results: list[list[float]] = []
    started = time.monotonic()
    for call in calls:
        left = timeout - (time.monotonic() - started) if timeout and results else timeout
        if results and left is not None and left <= 0:
            raise TimeoutError(f"the request did not finish within its timeout of {timeout:g} s")
        future = start_pooling(connection, replace(call, timeout=left, first_index=len(results)))
        try:
            results += map(floats_of, future.result())
        finally:
            future.cancel()  # After a Ctrl-C, this stops the work.
    return results


def _parts(inputs: Iterable[Any], added_tokens: int) -> Iterator[list[Any]]:
    """Runs of the inputs, each within a call's limits whatever the tokenizer makes of it."""
    part: list[Any] = []
    tokens = 0
    for one in inputs:
        most = _most_tokens(one) + added_tokens
        if part and (len(part) == MAX_INPUTS or tokens + most > MAX_INTEGERS):
            yield part
            part = []
            tokens = 0
        part.append(one)
        tokens += most
    if part:
        yield part


def _most_tokens(given: object) -> int:
    """The engine refuses an input that is neither text nor ids, as it must for any client."""
    return MOST_TOKENS_PER_CHARACTER * len(given) if isinstance(given, Sized) else 0
