"""JSON in and out: reading a request's body and the fields that routes share, and writing answers."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from fastapi import Request, Response
from pydantic import ConfigDict, Field
from starlette.exceptions import HTTPException

from vsgl.protocol.errors import EngineError, InvalidRequestError, QueueFullError
from vsgl.protocol.limits import LARGE_BYTES, MAX_MESSAGE_BYTES, parse_json
from vsgl.protocol.params import Limit
from vsgl.protocol.validation import JsonObject, Validated
from vsgl.runtime import log

BODY_SECONDS = 60
MAX_HELD_BYTES = 8 * MAX_MESSAGE_BYTES  # Past this, only small bodies are read.
_encoder = json.JSONEncoder(default=vars, check_circular=False)

Made = TypeVar("Made")


class Body(Validated):
    """The fields of a request that a route reads. The engine checks prompts, messages and tools."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    timeout: float | None = Field(default=None, gt=0)
    max_completion_tokens: Limit | None = None  # It is checked here, so that an error has the name that was sent.


@dataclass(frozen=True)
class Received:
    fields: JsonObject
    is_large: bool

    async def run(self, work: Callable[[], Made]) -> Made:
        """Work on a large body would hold up every stream, so that runs on another thread."""
        return await asyncio.to_thread(work) if self.is_large else work()


class BodyReader:
    """Reads requests' bodies, within a deadline and a limit on the bytes that all of them hold together."""

    def __init__(self) -> None:
        self.held_bytes = 0

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[Received]:
        """Read a JSON object. Its bytes count as held until the block ends."""
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self.held_bytes += len(chunk)
                    self._check_size(len(body))
            is_large = len(body) > LARGE_BYTES
            yield Received(await asyncio.to_thread(_parse_object, body) if is_large else _parse_object(body), is_large)
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        except EngineError as error:  # The engine logs every request that reaches it, and this one will not.
            log.info("request failed (%d %s): its body was refused", error.status, type(error).__name__)
            raise
        finally:
            self.held_bytes -= len(body)

    def _check_size(self, size: int) -> None:
        if size > MAX_MESSAGE_BYTES:
            raise InvalidRequestError(f"the body is over the limit of {MAX_MESSAGE_BYTES:,} bytes")
        if size > LARGE_BYTES and self.held_bytes > MAX_HELD_BYTES:
            raise QueueFullError(f"large uploads hold over {MAX_HELD_BYTES:,} bytes already; try again")


def _parse_object(body: bytearray) -> JsonObject:
    try:
        fields = parse_json(body)
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return fields


def json_response(body: object, status: int = 200) -> Response:
    return Response(_encoder.encode(body), status, media_type="application/json")


def json_pieces(body: object, is_large: bool) -> Iterator[str]:
    """JSON text. A large body takes the slower encoder that is written in Python, which lets other threads run."""
    if not is_large:
        yield _encoder.encode(body)
        return
    fragments = _encoder.iterencode(body)
    while piece := "".join(islice(fragments, 4096)):
        yield piece


def sse_event(body: object) -> str:
    return f"data: {_encoder.encode(body)}\n\n"
