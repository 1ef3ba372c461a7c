"""An open request for embeddings or for scores. To the scheduler, each of its inputs is a request of its own.

It may have more inputs than the queue holds. So only a window of them is submitted, and that is refilled as they end.
The window is wide enough to fill the steps, and no wider, since other requests have to wait behind it.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from vsgl.protocol.calls import Embed, Pooled, Rerank
from vsgl.protocol.codec import PackedIds
from vsgl.protocol.errors import EngineError, Failure
from vsgl.protocol.messages import ModelInfo, Pooling, Progress, Sampling, Submit
from vsgl.protocol.outputs import RequestMetrics
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.pooling_inputs import tokenize_inputs
from vsgl.tokenizer_proc.request import Caller, Choice, OpenRequest
from vsgl.tokenizer_proc.tokenizer import Tokenizer

NO_SAMPLING = Sampling(max_tokens=0, tokenizer_size=0)
ABORTED = Failure.of(EngineError("the request was aborted"))
# The scheduler plans a step before it reports the last one, so the window holds the inputs of this many steps.
STEPS_IN_WINDOW = 2


@dataclass(eq=False)
class PoolingInput:
    """One input of a `PoolingRequest`. The replay log treats it as it does a `Choice`."""

    request: "PoolingRequest"
    index: int
    prompt: PackedIds
    task: Pooling
    cached_tokens: int | None = None  # It is set when the input first runs.

    def to_submit(self, submit_id: int, max_chunk: int | None) -> Submit:
        return Submit(submit_id, self.prompt, NO_SAMPLING, self.task, max_chunk, self.request.call.cache_salt or "")


class Submitter(Protocol):
    def add(self, choice: PoolingInput) -> None:
        """Submit an input, and keep it in case of a crash."""


class PoolingRequest:
    """An open `Embed` or `Rerank` call. The frontend opens, aborts and closes it as it does an `OpenRequest`."""

    def __init__(self, caller: Caller, call: Embed | Rerank, config: EngineConfig) -> None:
        self.caller = caller
        self.call = call
        self.key = caller  # It has no request id, so its call id names it.
        self.config = config
        self.metrics = RequestMetrics(arrival_time=time.time())
        self.timer: asyncio.TimerHandle | None = None
        self.closed = False
        self.width = 1  # How much of the engine's capacity it holds. Until its inputs are tokenized, that is one.
        self.inputs: list[PoolingInput] = []
        self.submitted = 0  # How many of them have entered the window.
        self.choices: list[PoolingInput] = []  # These are in the window now.
        self.unsent: Pooled | Failure | None = None

    @property
    def finished(self) -> bool:
        return self.submitted == len(self.inputs) and not self.choices

    def text_bytes(self, call_bytes: int) -> int:
        """About how much text it has to tokenize. A reranker reads the query again with each document."""
        repeated = len(self.call.query) * len(self.call.documents) if isinstance(self.call, Rerank) else 0
        return call_bytes + repeated

    def tokenize(self, tokenizer: Tokenizer, model: ModelInfo) -> list[PoolingInput]:
        """This changes nothing, so it may run on another thread."""
        tokenized = tokenize_inputs(self.call, tokenizer, model)
        return [PoolingInput(self, index, prompt, tokenized.task) for index, prompt in enumerate(tokenized.prompts)]

    def refill(self, replay_log: Submitter, open_choices: int) -> int:
        """Submit the inputs that the window has room for. Returns the engine's new count of open choices."""
        if self.closed:  # It was aborted, or timed out, while it was being tokenized.
            return open_choices
        others = open_choices - self.width
        # It takes at most half of the room that other requests leave. But it always keeps one place, so it ends.
        most = max(1, min(STEPS_IN_WINDOW * self.config.max_concurrent, (self.config.capacity - others) // 2))
        tokens = sum(len(one.prompt) for one in self.choices)
        while self.submitted < len(self.inputs) and len(self.choices) < most:
            if tokens >= self.config.chunked_prefill_size and len(self.choices) >= STEPS_IN_WINDOW:
                break
            one = self.inputs[self.submitted]
            self.submitted += 1
            self.choices.append(one)
            tokens += len(one.prompt)
            replay_log.add(one)
        self.width = len(self.choices)
        return others + self.width

    def advance(self, one: PoolingInput, progress: Progress) -> None:
        """Take in an input's result, which is the only progress that it makes."""
        self.choices.remove(one)
        self.unsent = Pooled(one.index, progress.pooled, len(one.prompt), one.cached_tokens or 0, self.finished)

    def abort(self) -> None:
        self.unsent = ABORTED

    def take_delta(self) -> Pooled | Failure | None:
        delta = self.unsent
        self.unsent = None
        return delta


AnyRequest = OpenRequest | PoolingRequest
AnyChoice = Choice | PoolingInput
