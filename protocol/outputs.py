"""What a request returns. A stream's deltas have the same shape as the whole answer, and join to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before temperature and penalties."""

    token_id: int
    text: str
    logprob: float | None  # None for a prompt's first token, which nothing predicts.
    top: list["Logprob"] = field(default_factory=list)  # The likeliest tokens at this position, best first.
    bytes: list[int] | None = None  # Only of a token that is not whole characters, whose `text` cannot show them.
    special: bool = False  # Such a token adds nothing to an output's text.


@dataclass(frozen=True)
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class RequestMetrics:
    """When things happened to a request, in seconds since the epoch."""

    arrival_time: float
    scheduled_time: float | None = None
    first_token_time: float | None = None
    finish_time: float | None = None
    denoise_passes: int = 0  # Of a diffusion model, over all choices.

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
    # In a stream, only the first delta has these.
    prompt: str = ""
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None


def join(deltas: Sequence[RequestOutput]) -> RequestOutput:
    """The whole answer that a stream's deltas add up to."""
    if len(deltas) == 1 and len(deltas[0].outputs) == 1:
        return deltas[0]
    pieces: dict[int, list[CompletionOutput]] = {}
    for piece in chain.from_iterable(delta.outputs for delta in deltas):
        pieces.setdefault(piece.index, []).append(piece)
    outputs = [_join_choice(pieces[index]) for index in sorted(pieces)]
    last = deltas[-1]
    return replace(
        deltas[0], outputs=outputs, finished=last.finished, cached_tokens=last.cached_tokens, metrics=last.metrics
    )


def _join_choice(pieces: list[CompletionOutput]) -> CompletionOutput:
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs or []]
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if pieces[0].logprobs is None else logprobs,
    )
