"""A request for embeddings or for scores. Each of its inputs is a part.

It may have more inputs than the queue holds. So only a window of them is submitted, and that is refilled as they end.
The window is wide enough to fill the steps, and no wider, since other requests have to wait behind it.
"""

from collections.abc import Sequence
from concurrent.futures import Executor

from vsgl.protocol.calls import Embed, Pooled, Rerank
from vsgl.protocol.errors import EngineError, Failure
from vsgl.protocol.messages import ModelInfo, Pooling, Progress, Sampling, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.inputs.adapters import adapter_digest
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.jobs import Jobs
from vsgl.tokenizer_proc.requests.request import Caller, Part, Prompt, Request, describe_prompts

NO_SAMPLING = Sampling(max_tokens=0, tokenizer_size=0)
ABORTED = Failure.of(EngineError("the request was aborted"))
# The scheduler plans a step before it reports the last one, so the window holds the inputs of this many steps.
STEPS_IN_WINDOW = 2


class PoolingRequest(Request):
    def __init__(self, caller: Caller, call: Embed | Rerank, config: EngineConfig) -> None:
        # It has no request id, so its call id names it. Until its inputs are tokenized, it holds one place.
        super().__init__(caller, caller.call_id, call.timeout, width=1)
        self.call = call
        self.config = config
        self.adapter = ""  # Its digest, once the request has been prepared.
        self.submitted = 0  # How many of its inputs have entered the window.
        self.window: list[Part] = []
        self.unsent: Pooled | Failure | None = None

    def lane(self, jobs: Jobs, call_bytes: int) -> Executor:
        text_bytes = call_bytes
        if isinstance(self.call, Rerank):  # A reranker reads the query again with each document.
            text_bytes += len(self.call.query) * len(self.call.documents)
        return jobs.lane(text_bytes, kind="bulk")

    def prepare(self, inputs: InputProcessor, model: ModelInfo) -> Sequence[Part]:
        self.adapter = adapter_digest(self.call.lora, self.config, model)
        tokenized = inputs.pooling.encode(self.call, model)
        return [PoolingInput(self, index, Prompt(one.ids), one.task) for index, one in enumerate(tokenized)]

    def take_parts(self, room: int) -> Sequence[Part]:
        # It takes at most half of the room that other requests leave. But it always keeps one place, so it ends.
        most = max(1, min(STEPS_IN_WINDOW * self.config.max_concurrent, room // 2))
        tokens = sum(len(part.prompt.ids) for part in self.window)
        first = self.submitted
        while self.submitted < len(self.parts) and len(self.window) < most:
            if tokens >= self.config.chunked_prefill_size and len(self.window) >= STEPS_IN_WINDOW:
                break
            part = self.parts[self.submitted]
            self.submitted += 1
            self.window.append(part)
            tokens += len(part.prompt.ids)
        self.width = len(self.window)
        return self.parts[first : self.submitted]

    def add(self, part: "PoolingInput", values: bytes) -> None:
        self.window.remove(part)
        prompt = part.prompt
        self.unsent = Pooled(part.index, values, len(prompt.ids), prompt.cached_tokens or 0, self.finished)

    def take_delta(self) -> Pooled | Failure | None:
        delta = self.unsent
        self.unsent = None
        return delta

    @property
    def finished(self) -> bool:
        return self.submitted == len(self.parts) and not self.window

    def abort(self) -> None:
        self.unsent = ABORTED

    def describe_ending(self) -> str:
        return type(self.call).__name__.lower()

    def describe_size(self) -> list[str]:
        count = len(self.parts)
        inputs = "1 input" if count == 1 else f"{count:,} inputs"
        return [inputs, describe_prompts([part.prompt for part in self.parts])]


class PoolingInput(Part):
    request: PoolingRequest

    def __init__(self, request: PoolingRequest, index: int, prompt: Prompt, task: Pooling) -> None:
        super().__init__(request, prompt)
        self.index = index
        self.task = task
        self.has_result = False

    @property
    def finished(self) -> bool:
        return self.has_result

    def to_submit(self, submit_id: int, max_chunk: int | None) -> Submit:
        salt = self.request.call.cache_salt or ""
        return Submit(submit_id, self.prompt.ids, NO_SAMPLING, self.task, max_chunk, salt, adapter=self.request.adapter)

    def advance(self, progress: Progress) -> int:
        """Its result is the only progress that it makes."""
        self.has_result = True
        self.request.add(self, progress.pooled)
        return 0
