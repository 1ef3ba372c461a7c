"""llama.cpp's `/infill`, which its plugins for Vim and VS Code call at every pause in typing."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from vsgl.api.fields.answer_fields import one_value, refuse_unhonoured
from vsgl.api.fields.sampling import sampling_params
from vsgl.api.generation import Deltas, phase_seconds
from vsgl.api.http.bodies import Body, GenerationBody, sse_event
from vsgl.api.http.errors import openai_error
from vsgl.protocol.calls import MAX_INPUTS, Infill, SourceFile
from vsgl.protocol.errors import EngineError
from vsgl.protocol.outputs import Finish, RequestOutput, join
from vsgl.protocol.params import Count, SamplingParams
from vsgl.protocol.validation import JsonObject

MAX_RESPONSE_FIELDS = 256
NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Chunk(Body):
    filename: str = "tmp"
    text: str


class InfillBody(GenerationBody):
    input_prefix: str
    input_suffix: str
    prompt: str = ""  # The cursor's line so far, which follows the prefix.
    input_extra: list[Chunk] = Field(default=[], max_length=MAX_INPUTS, fail_fast=True)
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: list[str] = Field(default=[], max_length=MAX_RESPONSE_FIELDS, fail_fast=True)

    def infill(self) -> Infill:
        """An editor does not know the model's context, so the prompt may be cut."""
        return Infill(
            self.input_prefix + self.prompt,
            self.input_suffix,
            [SourceFile(chunk.filename, chunk.text) for chunk in self.input_extra],
            truncate=True,
            min_indent=self.n_indent,
            line_seconds=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        )


class InfillAnswer:
    """An `Answer`, whose members are described there."""

    opens_at_once = False
    is_large = False

    def __init__(self, fields: JsonObject, model: str, max_tokens: int) -> None:
        self.request = InfillBody(**fields)
        self.body: GenerationBody = self.request
        self.params = _sampling(fields, self.request, max_tokens)
        self.prompts = [self.request.infill()]
        self.model = model
        self.deltas: list[RequestOutput] = []
        self.sent_deltas = 0
        self.sent_tokens = 0

    @property
    def has_begun(self) -> bool:
        return bool(self.deltas)

    def add(self, deltas: Deltas) -> None:
        self.deltas += [delta for _, delta in deltas]

    def whole(self) -> Iterator[str]:
        # llama.vim ignores an answer that has a space after the colon of "content".
        yield json.dumps(self._result(), separators=(",", ":"))

    def chunks(self) -> Iterator[str]:
        for delta in self.deltas[self.sent_deltas :]:
            (piece,) = delta.outputs
            self.sent_tokens += len(piece.token_ids)
            counts = {"tokens_predicted": self.sent_tokens, "tokens_evaluated": len(self.deltas[0].prompt_token_ids)}
            yield sse_event({"index": 0, "content": piece.text, "tokens": piece.token_ids, "stop": False} | counts)
        self.sent_deltas = len(self.deltas)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def ending(self, error: EngineError | None) -> str:
        return sse_event(openai_error(str(error), error.status) if error else self._result())

    def _result(self) -> JsonObject:
        """The whole answer. As a stream's last event, it does not repeat the text."""
        output = join(self.deltas)
        (choice,) = output.outputs
        stop_string = next((event.stop_string for event in choice.events if isinstance(event, Finish)), None)
        result = {
            "index": 0,
            "content": "" if self.body.stream else choice.text,
            "tokens": choice.token_ids if self.request.return_tokens and not self.body.stream else [],
            "stop": True,
            "model": self.model,
            "tokens_predicted": len(choice.token_ids),
            "tokens_evaluated": len(output.prompt_token_ids),
            # This is how much of the context is in use. What came from the cache is `cache_n` in the timings.
            "tokens_cached": len(output.prompt_token_ids) + len(choice.token_ids),
            "prompt": output.prompt,
            "has_new_line": "\n" in choice.text,
            "truncated": output.prompt_truncated,
            "stop_type": "word" if stop_string else "eos" if choice.finish_reason == "stop" else "limit",
            "stopping_word": stop_string or "",
            "timings": _timings(output),
        }
        return _selected(result, self.request.response_fields) if self.request.response_fields else result


def _sampling(fields: JsonObject, body: InfillBody, max_tokens: int) -> SamplingParams:
    """llama.cpp's "infill" sampler keeps only the few tokens that are very likely. Here it keeps the likeliest one."""
    refuse_unhonoured({"n": one_value(fields, "n")}, {"n": (1,)}, honoured=())
    samplers = fields.get("samplers")
    if not isinstance(samplers, list) or "infill" not in samplers:
        return sampling_params(fields, body, max_tokens, {})
    params = sampling_params(fields | {"samplers": None}, body, max_tokens, {})
    # Code repeats itself, so a penalty that the model's makers recommend for chats applies only if it is listed.
    return params.model_copy(update={"temperature": 0.0} | ({} if "penalties" in samplers else NO_PENALTIES))


def _timings(output: RequestOutput) -> JsonObject:
    reading, writing = phase_seconds(output.metrics)
    prompt = _speed("prompt", len(output.prompt_token_ids) - output.cached_tokens, reading)
    predicted = _speed("predicted", len(output.outputs[0].token_ids), writing)
    return {"cache_n": output.cached_tokens} | prompt | predicted


def _speed(phase: str, tokens: int, seconds: float) -> JsonObject:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000.0 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds > 0 else 0.0,
    }


def _selected(result: JsonObject, paths: list[str]) -> JsonObject:
    """The values at paths such as `timings/prompt_n`, each under its whole path. An unknown path is left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/", 2):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
