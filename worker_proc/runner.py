"""The model runner. One step is a forward pass, logits for the positions that need them, and sampling."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from operator import attrgetter
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.interface import OVERFLOW_ADVICE, KVCache, StatePool
from vsgl.kernels.windowed_cache import WindowedCache
from vsgl.protocol import messages
from vsgl.protocol.errors import EngineError, Failure, GenerationError
from vsgl.protocol.images import Encoding
from vsgl.protocol.messages import PLACEHOLDER, Progress, Row, Sampling, Step, StepResult, Submit
from vsgl.qwen3.model import Decoder, ImageInputs
from vsgl.qwen3.pooler import Dense
from vsgl.qwen3.sharding import ProcessGroup, from_first_rank
from vsgl.runtime import log
from vsgl.worker_proc.denoise import DenoiseTask
from vsgl.worker_proc.disk.transfers import Transfers
from vsgl.worker_proc.drafter import Drafter, named_pools
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.grammar import Grammars
from vsgl.worker_proc.hidden import HiddenStates, token_indices
from vsgl.worker_proc.images import Images
from vsgl.worker_proc.pooling import PoolTask, pool_rows
from vsgl.worker_proc.sampler import Floats

LOGITS_CHUNK = 64  # Logits are computed for this many positions at a time. A whole prompt's would take gigabytes.
DEFERRED_PAUSE = 0.02  # If every row waits for its grammar, the worker leaves the CPU to that for this long.
IMAGE_TOO_LARGE = "there is not enough memory to encode an image; use a lower detail, or lower --image-tokens"
NOT_FINITE = f"the model's logits are not finite (NaN or infinity); {OVERFLOW_ADVICE}"


class Task(Protocol):
    """What a worker keeps of one request. All of it follows from the request's `Submit`."""

    sampling: Sampling

    def logit_positions(self, row: Row) -> list[int]:
        """The positions of the row whose logits are needed. Every rank must give the same answer."""

    def sample(self, row: Row, logits: Iterator[tuple[int, Floats]]) -> Progress:
        """Turn each of those positions and its logits into tokens and logprobs."""


class Forward(Protocol):
    def __call__(
        self,
        rows: Sequence[Row],
        outputs: Sequence[int],
        residual: Tensor | None = None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        """This is `Decoder.forward` on the rank's own pools. `outputs` has indices among all the rows' tokens."""


TASK_TYPES: dict[type, Callable[[Submit, Grammars | None], Task]] = {
    messages.Generation: GenerateTask,
    messages.Denoising: DenoiseTask,
    messages.Pooling: PoolTask,
}


@dataclass
class ModelRunner:
    """Runs each step on this rank's shard of the model. On a GPU, `forward` and `sample` are those of `cuda/`."""

    model: Decoder
    cache: KVCache | WindowedCache
    forward: Forward
    sample: Callable[[Decoder, HiddenStates, list[Row], dict[int, Task]], dict[int, Progress]]
    group: ProcessGroup
    states: StatePool | None = None  # Only a hybrid model has them.
    # An MTP head reads every token's hidden state. And with a capacity factor the tokens compete for the experts, so
    # leaving some out would change the others' answers.
    needs_every_token: bool = False
    grammars: Grammars | None = None  # Only the rank that samples has them.
    drafter: Drafter | None = None  # The same goes for a draft model.
    disk: Transfers | None = None
    images: Images | None = None  # Only a model with a vision tower has them.
    dense: Sequence[Dense] = ()  # An embedding goes through these.
    tasks: dict[int, Task] = field(default_factory=dict)
    next_tokens: dict[int, int] = field(default_factory=dict)  # What the last step chose for the requests that go on.
    paused: dict[int, Tensor] = field(default_factory=dict)  # By request id, the residual stream of a layered prefill.

    @property
    def pools(self) -> dict[str, KVCache | StatePool | None]:
        """This rank's pools of memory, by the names of their `CacheSpec`s. Only rank 0 has the drafter's."""
        return named_pools("model", self.cache, self.states) | (self.drafter.pools if self.drafter else {})

    @torch.inference_mode()
    def run(self, step: Step) -> StepResult:
        started = time.perf_counter()
        if not (step.disk and self.disk):
            self._release(step)
            return self._run(step, started)
        # The order matters. A released page may have been about to be written, or may now be read into.
        self.disk.call_off(step.disk)
        self._release(step)
        self.disk.start(step.disk)
        result = self._run(step, started)
        report = self.disk.report(may_wait=not step.rows)
        return replace(result, disk=report, seconds=time.perf_counter() - started)

    def _release(self, step: Step) -> None:
        for name, free in step.release.items():
            if pool := self.pools.get(name):
                pool.release(free)

    def _run(self, step: Step, started: float) -> StepResult:
        for request_id in step.left:
            task = self.tasks.pop(request_id)
            self.paused.pop(request_id, None)
            if self.drafter:
                self.drafter.forget(request_id)
            if self.grammars and isinstance(task, GenerateTask) and task.matcher:
                self.grammars.leave(task.matcher)
        for submit in step.joined:
            self.tasks[submit.id] = TASK_TYPES[type(submit.task)](submit, self.grammars)
        if self.images:
            self.images.update(step)
        rows = self._fill_placeholders(step.rows) if step.is_planned_ahead else step.rows
        self.next_tokens.clear()
        # Only a prefill needs much memory for activations. When the last request ends, the workers get a step with no
        # rows, so an idle worker frees that memory here.
        if not any(row.kind in ("prefill", "pool", "encode") for row in rows):
            self.model.kernels.release_scratch()
        if not rows:
            return StepResult([])
        try:
            drafting = time.perf_counter()
            rows = self._fill_drafts(step) if step.draft_rows or step.draft_passes else rows
            draft_seconds = time.perf_counter() - drafting
            # A layered prefill goes through other layers than the rest of the step, so it has a pass of its own.
            whole = sorted((row for row in rows if row.tokens and not row.is_layered), key=attrgetter("adapter"))
            progress = self._run_pass(whole) if whole else {}
            for row in rows:
                if row.is_layered:
                    progress |= self._run_pass([row], self.paused.pop(row.id, None))
            progress |= {row.id: self._encode(row.id, row.encoding) for row in rows if row.encoding}
        except (MemoryError, RuntimeError) as error:
            if not self._can_go_on_after(error):
                raise
            log.warning("a step of %d tokens ran out of memory", sum(len(row.tokens) for row in rows))
            self.model.expert_counters.take()
            self.model.kernels.release_scratch()  # Otherwise a smaller step would free none of it.
            return StepResult([], out_of_memory=True)
        if all(one.deferred for one in progress.values()):
            time.sleep(DEFERRED_PAUSE)
        for one in progress.values():
            if one.tokens and one.tokens[-1] not in self.tasks[one.id].sampling.stop_ids:
                self.next_tokens[one.id] = one.tokens[-1]
        experts = self.model.expert_counters.take()
        seconds = time.perf_counter() - started
        return StepResult([progress[row.id] for row in rows], experts, seconds=seconds, draft_seconds=draft_seconds)

    def _can_go_on_after(self, error: Exception) -> bool:
        """If there are other ranks, they are waiting for this one in a collective, and only a restart frees them."""
        return self.group.size == 1 and _is_out_of_memory(error)

    def _encode(self, request_id: int, encoding: Encoding) -> Progress:
        """A smaller step would not make an image smaller, so one that runs out of memory fails its own request."""
        assert self.images
        try:
            return self.images.encode(request_id, encoding)
        except (MemoryError, RuntimeError) as error:
            if not self._can_go_on_after(error):
                raise
            return Progress(request_id, error=Failure.of(GenerationError(IMAGE_TOO_LARGE)))

    def _run_pass(self, rows: list[Row], residual: Tensor | None = None) -> dict[int, Progress]:
        images = self.images.inputs(rows) if self.images else None
        if (row := rows[0]).end_layer:
            self.paused[row.id] = self.forward(rows, range(len(row.tokens)), residual, images)
            return {row.id: Progress(row.id)}
        outputs = self._outputs(rows)
        hidden = HiddenStates(rows, outputs, self.forward(rows, outputs, residual, images))
        progress = self.sample(self.model, hidden, rows, self.tasks)
        if self.drafter:
            self.drafter.follow(hidden, progress, self.tasks)
        return progress | pool_rows(hidden, rows, self.tasks, self.dense)

    def _outputs(self, rows: list[Row]) -> Sequence[int]:
        """The indices of the tokens whose final hidden states are read, for logits or for pooling."""
        tokens = sum(len(row.tokens) for row in rows)
        if self.needs_every_token or tokens == len(rows):
            return range(tokens)
        positions: dict[int, Sequence[int]] = {}
        for row in rows:
            task = self.tasks[row.id]
            positions[row.id] = task.pooled_positions(row) if isinstance(task, PoolTask) else task.logit_positions(row)
        # If none is read, the last token stands in. So no kernel and no collective gets an empty input.
        return token_indices(rows, positions) or [tokens - 1]

    def _fill_placeholders(self, rows: list[Row]) -> list[Row]:
        """Give each row the token that the last step chose. A row whose request stopped, or got none, is left out."""
        tokens = self._broadcast([self.next_tokens.get(row.id, PLACEHOLDER) for row in rows])
        return [replace(row, tokens=[token]) for row, token in zip(rows, tokens, strict=True) if token != PLACEHOLDER]

    def _fill_drafts(self, step: Step) -> list[Row]:
        """Run the drafter, and put its drafts in place of the placeholders."""
        drafts = self.drafter.propose(step, self.tasks) if self.drafter else {}
        own = [token for row in step.rows for token in [row.tokens[0], *drafts.get(row.id, row.tokens[1:])]]
        tokens = iter(self._broadcast(own))
        return [replace(row, tokens=list(islice(tokens, len(row.tokens)))) for row in step.rows]

    def _broadcast(self, tokens: list[int]) -> list[int]:
        return from_first_rank(tokens, self.group, self.model.kernels.device)


def sample_on_host(
    model: Decoder, hidden: HiddenStates, rows: list[Row], tasks: dict[int, Task], threads: Executor | None = None
) -> dict[int, Progress]:
    """Give each row that has a task in `tasks` its own slice of the step's logits."""
    positions = {row.id: tasks[row.id].logit_positions(row) for row in rows if row.id in tasks}
    logits = StepLogits(model, hidden.at(positions))
    *firsts, count = accumulate(map(len, positions.values()), initial=0)

    def sample_row(row: Row, first: int) -> Progress:
        own = positions[row.id]
        try:
            return tasks[row.id].sample(row, zip(own, logits.slice(first, len(own)), strict=False))
        except EngineError as error:  # Such an error is this request's own, so the others go on.
            return Progress(row.id, error=Failure.of(error))

    own_rows = [row for row in rows if row.id in positions]
    # When all the logits fit in one chunk, the rows can be sampled in any order, and so in parallel.
    if threads and len(own_rows) > 1 and 1 < count <= LOGITS_CHUNK:
        logits.compute_up_to(count)
        progress = list(threads.map(sample_row, own_rows, firsts))
    else:
        progress = list(map(sample_row, own_rows, firsts))
        logits.compute_up_to(count)  # The other ranks compute every chunk, and wait for this one to do the same.
    return {one.id: one for one in progress}


class StepLogits:
    """The logits of some hidden states, computed a chunk at a time as they are read. Only the last is kept."""

    def __init__(self, model: Decoder, hidden: Tensor) -> None:
        self.model = model
        self.hidden = hidden
        self.chunk: Floats = np.empty(0, np.float32)
        self.computed = 0  # The chunk starts `LOGITS_CHUNK` positions before this.

    def slice(self, first: int, count: int) -> Iterator[Floats]:
        """Yield the logits of each of `count` positions. Ranks other than 0 help to compute them, and get none."""
        for index in range(first, first + count):
            self.compute_up_to(index + 1)
            if len(self.chunk):
                logits = self.chunk[index % LOGITS_CHUNK]
                if not (np.isfinite(logits.max()) and np.isfinite(logits.min())):
                    raise GenerationError(NOT_FINITE)
                yield logits

    def compute_up_to(self, end: int) -> None:
        while self.computed < end:
            hidden = self.hidden[self.computed : self.computed + LOGITS_CHUNK]
            self.chunk = self.model.logits(hidden).float().cpu().numpy()
            self.computed += LOGITS_CHUNK


def _is_out_of_memory(error: Exception) -> bool:
    # torch raises a RuntimeError, whose words differ between a CPU and a GPU.
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)
