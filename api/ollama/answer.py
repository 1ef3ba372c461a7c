"""The answer of `/api/chat` and `/api/generate`: one object, or a stream with an object on each line.

Each line but the last has the next part of the answer. The last has an empty part and the figures, since some clients
do not look for text there. A whole answer is that last line with all the parts in it.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import assert_never

from vsgl.api.blocks import arguments_object
from vsgl.api.completions.envelope import LARGE_VALUES, HeldChoice
from vsgl.api.completions.logprobs import chat_logprobs
from vsgl.api.generation import Deltas, phase_seconds
from vsgl.api.http.bodies import GenerationBody, json_pieces
from vsgl.api.ollama.context import write_context
from vsgl.api.ollama.times import Stopwatch, nanoseconds, timestamp
from vsgl.client.client import Prompt
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import EngineError
from vsgl.protocol.outputs import (
    CallArguments,
    CallStart,
    ChatEvent,
    CompletionOutput,
    Finish,
    Logprob,
    RequestOutput,
    Text,
    Thought,
)
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject

NDJSON = "application/x-ndjson"


@dataclass
class Part:
    """What one step has added to the answer, or what all of them have."""

    content: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    logprobs: list[Logprob] | None = None


Shape = Callable[[Part], JsonObject]  # The two routes differ in where a line has its part.


def chat_shape(part: Part) -> JsonObject:
    calls = {"tool_calls": part.calls} if part.calls else {}
    return {"message": {"role": "assistant", "content": "".join(part.content), **_thinking(part), **calls}}


def generate_shape(part: Part) -> JsonObject:
    return {"response": "".join(part.content), **_thinking(part)}


def _thinking(part: Part) -> JsonObject:
    return {"thinking": "".join(part.thinking)} if part.thinking else {}


def line(model: str, shape: Shape, part: Part, done_reason: str | None = None) -> JsonObject:
    logprobs = {"logprobs": chat_logprobs(part.logprobs)["content"]} if part.logprobs else {}
    done = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
    return {"model": model, "created_at": timestamp(time.time()), **shape(part), **done, **logprobs}


class OllamaAnswer:
    """An `Answer`, whose members are described there."""

    opens_at_once = False

    def __init__(
        self, model: str, shape: Shape, body: GenerationBody, prompt: Prompt, params: SamplingParams, watch: Stopwatch
    ) -> None:
        self.model = model
        self.shape = shape
        self.body = body
        self.prompts = [prompt]
        self.params = params
        self.watch = watch
        self.chat = prompt if isinstance(prompt, Chat) else None
        self.prompt_tokens = 0
        self.output_tokens = 0
        self.last: RequestOutput | None = None
        self.total = Part()
        self.held = HeldChoice()  # This has the logprobs of a whole answer, packed.
        self.unsent: list[Part] = []
        self.call: CallStart | None = None  # A call's arguments must be an object, so it is held until it has ended.
        self.arguments: list[str] = []

    @property
    def has_begun(self) -> bool:
        return self.last is not None

    @property
    def is_large(self) -> bool:
        tokens = 10 * len(self.unsent) if self.body.stream else self.output_tokens
        return tokens * (1 + (self.params.logprobs or 0)) > LARGE_VALUES

    def add(self, deltas: Deltas) -> None:
        for _, delta in deltas:
            self.prompt_tokens = self.prompt_tokens or len(delta.prompt_token_ids)
            self.last = delta
            for piece in delta.outputs:
                self._add_piece(piece)

    def whole(self) -> Iterator[str]:
        if self.params.logprobs is not None:
            self.total.logprobs = self.held.joined().logprobs
        yield from json_pieces(self._last_line(self.total), self.is_large)

    def chunks(self) -> Iterator[str]:
        parts = self.unsent
        self.unsent = []
        for part in parts:
            yield _written(line(self.model, self.shape, part))

    def keep_alive(self) -> str:
        """Clients parse every line, even a blank one, so this is a part with nothing in it."""
        return _written(line(self.model, self.shape, Part()))

    def ending(self, error: EngineError | None) -> str:
        return "".join(self.chunks()) + _written({"error": str(error)} if error else self._last_line(Part()))

    def _add_piece(self, piece: CompletionOutput) -> None:
        self.output_tokens += len(piece.token_ids)
        part = Part(logprobs=piece.logprobs)
        if not self.chat and piece.text:
            part.content.append(piece.text)
        for event in piece.events:
            self._add_event(event, part)
        self.total.content += part.content
        self.total.thinking += part.thinking
        self.total.calls += part.calls
        if self.body.stream:
            self.unsent += [part] if any(vars(part).values()) else []
        elif piece.logprobs is not None:
            self.held.add(piece)

    def _add_event(self, event: ChatEvent, part: Part) -> None:
        if self.call and not isinstance(event, CallArguments):
            self._end_call(self.call, event if isinstance(event, Finish) else None, part)
        match event:
            case Thought(text):
                part.thinking.append(text)
            case Text(text):
                part.content.append(text)
            case CallStart():
                self.call = event
            case CallArguments(_, text):
                self.arguments.append(text)
            case Finish():
                pass
            case unknown:
                assert_never(unknown)

    def _end_call(self, call: CallStart, finish: Finish | None, part: Part) -> None:
        """A call that has been cut off is shown as text, so that no client runs it."""
        text = "".join(self.arguments)
        self.call = None
        self.arguments = []
        if (arguments := arguments_object(call.name, text, finish)) is None:
            part.content.append(f"{call.name}({text}")
        else:
            function = {"index": call.index, "name": call.name, "arguments": arguments}
            part.calls.append({"id": call.id, "function": function})

    def _last_line(self, part: Part) -> JsonObject:
        assert self.last
        reading, writing = phase_seconds(self.last.metrics)
        figures = {
            **self.watch.durations(),
            "prompt_eval_count": self.prompt_tokens,
            "prompt_eval_cached_count": self.last.cached_tokens,
            "prompt_eval_duration": nanoseconds(reading),
            "eval_count": self.output_tokens,
            "eval_duration": nanoseconds(writing),
        }
        last = line(self.model, self.shape, part, self.last.outputs[-1].finish_reason) | figures
        if self.chat and self.shape is generate_shape:
            answer = {"role": "assistant", "content": "".join(self.total.content)}
            last["context"] = write_context([*self.chat.messages, answer])
        return last


def _written(body: JsonObject) -> str:
    return "".join(json_pieces(body, is_large=False)) + "\n"
