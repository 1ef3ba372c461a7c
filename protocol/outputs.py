"""What a request returns. A stream's deltas have the same shape as the whole answer, and `join` adds them up to it.

A chat's output also comes as typed events. The tokenizer process parses the model's text into them once, so each
HTTP API only has to encode them.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import Discriminator

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Thought:
    """The next piece of the model's reasoning, which comes before its answer."""

    text: str
    kind: Literal["thought"] = "thought"


@dataclass(frozen=True)
class Text:
    """The next piece of the answer."""

    text: str
    kind: Literal["text"] = "text"


@dataclass(frozen=True)
class CallStart:
    """The model has begun to call a tool. A choice's calls are numbered from 0."""

    index: int
    name: str
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)
    kind: Literal["call_start"] = "call_start"


@dataclass(frozen=True)
class CallArguments:
    """The next piece of a call's arguments, which add up to JSON text."""

    index: int
    text: str
    kind: Literal["call_arguments"] = "call_arguments"


@dataclass(frozen=True)
class Finish:
    """A choice's last event. The reason is `tool_calls` if the model stopped after a whole call."""

    reason: FinishReason | Literal["tool_calls"]
    stop_string: str | None = None  # The one that ended the choice, if one did.
    kind: Literal["finish"] = "finish"


ChatEvent = Annotated[Thought | Text | CallStart | CallArguments | Finish, Discriminator("kind")]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before temperature and penalties."""

    token_id: int
    text: str
    logprob: float | None  # It is None for a prompt's first token, which nothing predicts.
    top: list["Logprob"] = field(default_factory=list)  # The likeliest tokens at this position, best first.
    bytes: list[int] | None = None  # Set if the token is not whole characters, since `text` cannot show it then.
    special: bool = False  # A special token adds nothing to an output's text.


@dataclass(frozen=True)
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    # In a chat, this is `text` after parsing. The three properties are its public form, and the events may change.
    events: list[ChatEvent] = field(default_factory=list, compare=False, repr=False)

    @property
    def content(self) -> str:
        """A chat's answer, without the thought and the tool calls."""
        return "".join(event.text for event in self.events if isinstance(event, Text))

    @property
    def reasoning(self) -> str:
        """A chat's thought."""
        return "".join(event.text for event in self.events if isinstance(event, Thought))

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """A chat's calls in OpenAI's shape. In a stream, a call's later pieces have only its index and arguments."""
        calls: dict[int, dict[str, Any]] = {}
        for event in self.events:
            match event:
                case CallStart(index, name, call_id):
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"index": index, "id": call_id, "type": "function", "function": function}
                case CallArguments(index, text):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        return list(calls.values())


@dataclass(frozen=True)
class RequestMetrics:
    """When things happened to a request, in seconds since the epoch."""

    arrival_time: float
    scheduled_time: float | None = None
    first_token_time: float | None = None
    finish_time: float | None = None
    denoise_passes: int = 0  # How many passes a diffusion model has run, over all choices.

    @property
    def queue_time(self) -> float | None:
        """Seconds between arriving and first running."""
        return None if self.scheduled_time is None else self.scheduled_time - self.arrival_time


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    outputs: list[CompletionOutput]
    finished: bool
    cached_tokens: int
    metrics: RequestMetrics
    # In a stream, only the first delta has the last four fields.
    prompt: str = ""
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    prompt_truncated: bool = False  # Only a prompt that allows it is ever cut.


def join(deltas: Sequence[RequestOutput]) -> RequestOutput:
    """The whole answer that a stream's deltas add up to."""
    if len(deltas) == 1 and len(deltas[0].outputs) == 1:
        return deltas[0]
    pieces: dict[int, list[CompletionOutput]] = {}
    for piece in chain.from_iterable(delta.outputs for delta in deltas):
        pieces.setdefault(piece.index, []).append(piece)
    outputs = [join_choice(pieces[index]) for index in sorted(pieces)]
    last = deltas[-1]
    return replace(
        deltas[0], outputs=outputs, finished=last.finished, cached_tokens=last.cached_tokens, metrics=last.metrics
    )


def join_choice(pieces: list[CompletionOutput]) -> CompletionOutput:
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs or []]
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if pieces[0].logprobs is None else logprobs,
        events=[event for piece in pieces for event in piece.events],
    )
