"""`/v1/completions`: OpenAI's request and response shapes around `Client.generate_stream`."""

import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ConfigDict, Field, StrictInt

from vsgl.launcher.http.streams import merge
from vsgl.launcher.http.wire import error_body, event, json_response, read_object
from vsgl.protocol.checked import Checked
from vsgl.protocol.client import Client
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.outputs import CompletionOutput, Logprob, RequestOutput, join
from vsgl.protocol.params import SamplingParams

DEFAULT_MAX_TOKENS = 16  # As at OpenAI.
MAX_PROMPTS = 256


class StreamOptions(Checked):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class CompletionBody(Checked):
    """The fields that are not `SamplingParams`."""

    model_config = ConfigDict(extra="ignore")

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    timeout: float | None = Field(default=None, gt=0)

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class Completion:
    """Writes the response to one request, whole or in chunks."""

    def __init__(self, fields: dict[str, Any], model: str) -> None:
        self.body = CompletionBody(**fields)
        if len(self.body.prompts) > MAX_PROMPTS:
            raise InvalidRequestError(
                f"prompt lists {len(self.body.prompts):,} prompts, and the limit is {MAX_PROMPTS}"
            )
        given = {name: fields[name] for name in SamplingParams.model_fields if fields.get(name) is not None}
        self.lists_prompt_logprobs = "prompt_logprobs" in given
        defaults: dict[str, Any] = {
            "max_tokens": DEFAULT_MAX_TOKENS,
            "prompt_logprobs": given.get("logprobs") if self.body.echo else None,
        }
        self.params = SamplingParams(**defaults | given)
        self.header = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self.firsts: dict[int, RequestOutput] = {}  # Each prompt's first delta, which carries the prompt.
        self.offsets: dict[int, int] = {}  # For each choice that has begun, where its next token's text starts.
        self.generated = 0

    def choices(self, prompt: int, output: RequestOutput) -> list[dict[str, Any]]:
        first = self.firsts.setdefault(prompt, output)
        return [self._choice(prompt * self.params.n + piece.index, first, piece) for piece in output.outputs]

    def usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(first.prompt_token_ids) for first in self.firsts.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.generated,
            "total_tokens": prompt_tokens + self.generated,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in self.firsts.values())},
        }

    def _choice(self, index: int, first: RequestOutput, piece: CompletionOutput) -> dict[str, Any]:
        self.generated += len(piece.token_ids)
        choice: dict[str, Any] = {"index": index, "text": piece.text, "token_ids": piece.token_ids}
        logprobs = piece.logprobs or []
        if index not in self.offsets:
            self.offsets[index] = 0 if self.body.echo else len(first.prompt)
            if self.body.echo:
                choice["text"], logprobs = first.prompt + piece.text, (first.prompt_logprobs or []) + logprobs
            if self.lists_prompt_logprobs:
                choice["prompt_logprobs"] = [asdict(logprob) for logprob in first.prompt_logprobs or []]
        choice["logprobs"] = None if piece.logprobs is None else self._logprobs(index, logprobs)
        return choice | {"finish_reason": piece.finish_reason}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> dict[str, Any]:
        offsets = []
        for logprob in logprobs:
            offsets.append(self.offsets[index])
            self.offsets[index] += len(logprob.text)
        return {
            "tokens": [logprob.text for logprob in logprobs],
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            "top_logprobs": [None if logprob.logprob is None else _by_text(logprob) for logprob in logprobs],
            "text_offset": offsets,
        }


def _by_text(chosen: Logprob) -> dict[str, float | None]:
    """The likeliest tokens and the chosen one. Of two with the same text, the likelier stands."""
    table: dict[str, float | None] = {}
    for logprob in (*chosen.top, chosen):
        table.setdefault(logprob.text, logprob.logprob)
    return table


async def complete(request: Request, client: Client, model: str) -> Response:
    completion = Completion(await read_object(request), model)
    body = completion.body
    deltas = merge(request, [client.generate_stream(p, completion.params, timeout=body.timeout) for p in body.prompts])
    if body.stream:
        # Wait for the first delta, so that a refusal is an HTTP status and not an event in a 200.
        return StreamingResponse(_events(completion, await anext(deltas), deltas), media_type="text/event-stream")
    streams: list[list[RequestOutput]] = [[] for _ in body.prompts]
    async for prompt, delta in deltas:
        streams[prompt].append(delta)
    choices = [choice for prompt, stream in enumerate(streams) for choice in completion.choices(prompt, join(stream))]
    return json_response(completion.header | {"choices": choices, "usage": completion.usage()})


async def _events(
    completion: Completion, first: tuple[int, RequestOutput], rest: AsyncIterator[tuple[int, RequestOutput]]
) -> AsyncIterator[str]:
    def chunks(prompt: int, delta: RequestOutput) -> str:
        return "".join(event(completion.header | {"choices": [one]}) for one in completion.choices(prompt, delta))

    try:
        yield chunks(*first)
        async for item in rest:
            yield chunks(*item)
        if completion.body.stream_options.include_usage:
            yield event(completion.header | {"choices": [], "usage": completion.usage()})
    except EngineError as error:
        yield event(error_body(str(error), error.status))
    yield "data: [DONE]\n\n"
