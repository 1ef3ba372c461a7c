"""`/v1/completions`: OpenAI's request and response shapes around `Client.generate_stream`."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ConfigDict, Field

from vsgl.launcher.http.streams import merge
from vsgl.launcher.http.wire import error_body, event, json_response, read_object
from vsgl.protocol.checked import Checked, brief
from vsgl.protocol.client import Client
from vsgl.protocol.config import EngineConfig
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.outputs import CompletionOutput, Logprob, RequestOutput, join
from vsgl.protocol.params import SamplingParams

DEFAULT_MAX_TOKENS = 16  # As at OpenAI.
MAX_PROMPT_LOGPROBS = 128


class StreamOptions(Checked):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class CompletionBody(Checked):
    """The fields that are not `SamplingParams`."""

    model_config = ConfigDict(extra="ignore")

    prompt: Any
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    timeout: float | None = Field(default=None, gt=0)


class Completion:
    """Writes the response to one request, whole or in chunks."""

    def __init__(self, fields: dict[str, Any], config: EngineConfig) -> None:
        self.body = CompletionBody(**fields)
        given = {name: fields[name] for name in SamplingParams.model_fields if fields.get(name) is not None}
        self.lists_prompt_logprobs = "prompt_logprobs" in given
        implied: Any = given.get("logprobs") if self.body.echo else None
        self.params = params = SamplingParams(**{"max_tokens": DEFAULT_MAX_TOKENS, "prompt_logprobs": implied} | given)
        self.prompts = _list_prompts(self.body.prompt, params.n, config.places)
        if (
            params.prompt_logprobs is not None
            and (copies := params.n * (params.prompt_logprobs + 1)) > MAX_PROMPT_LOGPROBS
        ):
            raise InvalidRequestError(
                f"each choice repeats the prompt's logprobs, which makes {copies} for each of its tokens, "
                f"and the limit is {MAX_PROMPT_LOGPROBS}; lower n or logprobs"
            )
        self.header = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": config.model,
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
                choice["prompt_logprobs"] = first.prompt_logprobs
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


def _list_prompts(prompt: Any, choices: int, places: int) -> list[Any]:
    """Tell one prompt from a list of them. The engine checks the token ids."""
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if len(prompts) * choices > places:
        raise InvalidRequestError(
            f"{len(prompts):,} prompts with n {choices} are more than the {places} choices that can be open at once; "
            "send fewer or raise --max-queue-size"
        )
    for one in prompts:
        if not isinstance(one, str | list):
            raise InvalidRequestError(f"a prompt must be text or a list of token ids, got {brief(one)}")
    return prompts


def _by_text(chosen: Logprob) -> dict[str, float | None]:
    """The likeliest tokens and the chosen one. Of two with the same text, the likelier stands."""
    table: dict[str, float | None] = {}
    for logprob in (*chosen.top, chosen):
        table.setdefault(logprob.text, logprob.logprob)
    return table


async def complete(request: Request, client: Client, config: EngineConfig) -> Response:
    completion = Completion(await read_object(request), config)
    body = completion.body
    deltas = merge(
        request, [client.generate_stream(p, completion.params, timeout=body.timeout) for p in completion.prompts]
    )
    if body.stream:
        # Wait for the first delta, so that a refusal is an HTTP status and not an event in a 200.
        return StreamingResponse(_events(completion, await anext(deltas), deltas), media_type="text/event-stream")
    streams: list[list[RequestOutput]] = [[] for _ in completion.prompts]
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
