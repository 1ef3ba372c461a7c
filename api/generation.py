"""Running an HTTP request's prompts on the engine, and answering with one JSON object or with a stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Protocol

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from vsgl.api.http.bodies import GenerationBody
from vsgl.client.client import Client, Prompt
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.outputs import RequestMetrics, RequestOutput
from vsgl.protocol.params import SamplingParams

STATUS_SECONDS = 30.0  # A stream waits at most this long for its first token, so that a failure can be an HTTP status.
KEEP_ALIVE_SECONDS = 3.0  # Agents and proxies give up on a silent stream, and a long prefill can take minutes.
# With a tiny model, a socket write costs more than a token. So each stream pauses between writes, for longer when more
# requests are open. A real model's steps take longer than the pause, so it adds no delay.
PAUSE_PER_REQUEST = 0.0005
MAX_PAUSE = 0.04
PIECES_PER_WRITE = 12
SERVER_SENT_EVENTS = "text/event-stream"

Deltas = list[tuple[int, RequestOutput]]  # Each delta comes with the index of its prompt.

_open_requests: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly, so they are kept here.


class Answer(Protocol):
    """One API's answer to one request, as it is being made."""

    body: GenerationBody
    params: SamplingParams
    opens_at_once: bool  # Whether its stream opens when the engine has accepted the request, or with the first token.

    @property
    def prompts(self) -> Sequence[Prompt]:
        """Each prompt becomes one request to the engine."""

    @property
    def has_begun(self) -> bool:
        """Whether every prompt has had a delta."""

    @property
    def is_large(self) -> bool:
        """Whether what is to be written next would hold up the event loop."""

    def add(self, deltas: Deltas) -> None:
        """Take in what the engine has sent."""

    def whole(self) -> Iterator[str]:
        """The JSON of the whole answer."""

    def chunks(self) -> Iterator[str]:
        """The stream's events for what has been added since the last call."""

    def keep_alive(self) -> str:
        """What to send after some seconds of silence."""

    def ending(self, error: EngineError | None) -> str:
        """The stream's last events."""


async def respond(request: Request, client: Client, answer: Answer, stream_type: str = SERVER_SENT_EVENTS) -> Response:
    generate = partial(client.generate_stream, timeout=answer.body.timeout, announce=answer.opens_at_once)
    streams = [generate(prompt, answer.params) for prompt in answer.prompts]
    merged = _merge(request, streams)
    opens_at = time.monotonic() + STATUS_SECONDS
    async for deltas in merged:
        answer.add(deltas)
        overdue = not answer.opens_at_once and time.monotonic() >= opens_at
        if answer.body.stream and (answer.has_begun or overdue):
            return StreamingResponse(_events(answer, merged), media_type=stream_type)
    if answer.is_large:
        return StreamingResponse(_on_thread(answer.whole()), media_type="application/json")
    return Response("".join(answer.whole()), media_type="application/json")


async def _events(answer: Answer, later: AsyncIterator[Deltas]) -> AsyncIterator[str]:
    keep_alive_at = 0.0
    try:
        while True:
            if answer.is_large:
                async for text in _on_thread(answer.chunks()):
                    yield text
            text = "".join(answer.chunks())
            if text or time.monotonic() >= keep_alive_at:
                yield text or answer.keep_alive()
                keep_alive_at = time.monotonic() + KEEP_ALIVE_SECONDS
            if (deltas := await anext(later, None)) is None:
                break
            answer.add(deltas)
        yield answer.ending(None)
    except EngineError as error:
        yield answer.ending(error)


async def _on_thread(pieces: Iterator[str]) -> AsyncIterator[str]:
    """Make the pieces of a large text on another thread, so that the other streams go on meanwhile."""
    while text := await asyncio.to_thread(lambda: "".join(islice(pieces, PIECES_PER_WRITE))):
        yield text


async def _merge(request: Request, streams: Sequence[AsyncIterator[RequestOutput]]) -> AsyncGenerator[Deltas, None]:
    """Yield the deltas of all the streams as they come, or none after a silence. An error or a disconnect ends all."""
    arrived: asyncio.Queue[tuple[int, RequestOutput] | EngineError] = asyncio.Queue()

    async def read(index: int) -> None:
        try:
            async for delta in streams[index]:
                arrived.put_nowait((index, delta))
        except EngineError as error:
            arrived.put_nowait(error)

    async def read_until_disconnect() -> None:
        readers = [asyncio.create_task(read(index)) for index in range(len(streams))]
        # The only ASGI message after the body is a disconnect. It also comes when the response is complete,
        # so no reader outlives the HTTP request.
        await request.receive()
        for reader in readers:
            reader.cancel()
        arrived.put_nowait(InvalidRequestError("the client disconnected"))

    task = asyncio.create_task(read_until_disconnect())
    _open_requests.add(task)
    task.add_done_callback(_open_requests.discard)
    unfinished = len(streams)
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                items = [await arrived.get()]
        except TimeoutError:
            yield []
            continue
        items += [arrived.get_nowait() for _ in range(arrived.qsize())]
        if deltas := [item for item in items if not isinstance(item, EngineError)]:
            unfinished -= sum(delta.finished for _, delta in deltas)
            yield deltas
        if not unfinished:
            return
        if errors := [item for item in items if isinstance(item, EngineError)]:
            raise errors[0]
        await asyncio.sleep(min(MAX_PAUSE, PAUSE_PER_REQUEST * len(_open_requests)))


def phase_seconds(times: RequestMetrics) -> tuple[float, float]:
    """How long a finished request took to read its prompt, and then to write its answer. The queue is in neither."""
    ended = times.finish_time or times.arrival_time
    began = times.scheduled_time or ended
    read = times.first_token_time or ended
    return read - began, ended - read
