"""Running one step: the forward pass, logits for the tokens that need them, and sampling."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from vsgl.protocol.calls import Failure
from vsgl.protocol.child import log
from vsgl.protocol.errors import EngineError, GenerationError
from vsgl.protocol.messages import Progress, Row, Step, StepResult, Submit
from vsgl.qwen3.batch import Batch
from vsgl.qwen3.model import Decoder
from vsgl.worker_proc.sampler import Floats, Sampler, score

LOGIT_ROWS = 64  # At a time: a whole prompt's logits would take gigabytes.


@dataclass(frozen=True)
class Running:
    submit: Submit
    sampler: Sampler


class Runner:
    def __init__(self, model: Decoder, pages: int, alone: bool, checkpoint: Path = Path()) -> None:
        self.model, self.cache, self.alone = model, model.new_cache(pages), alone
        self.checkpoint = checkpoint
        self.requests: dict[int, Running] = {}

    def run(self, step: Step) -> StepResult:
        for request_id in step.left:
            del self.requests[request_id]
        for submit in step.joined:
            self.requests[submit.id] = Running(submit, Sampler(submit, self.checkpoint))
        self.cache.release(step.release)
        try:
            return self._run_rows(step) if step.rows else StepResult([])
        except (MemoryError, RuntimeError) as error:
            # With peers, they are waiting for this rank in a collective, and only a restart can free them.
            if not self.alone or not _is_out_of_memory(error):
                raise
            log.warning("a step of %d tokens ran out of memory", sum(len(row.tokens) for row in step.rows))
            self.model.tally.take()
            return StepResult([], out_of_memory=True)

    def _run_rows(self, step: Step) -> StepResult:
        batch = Batch.of(step.rows)
        hidden = self.model.forward(batch, self.cache)
        positions = [self._predicting(row) for row in step.rows]
        wanted = [
            first + position - row.start
            for row, first, own in zip(step.rows, batch.bounds.tolist(), positions, strict=False)
            for position in own
        ]
        logits = self._logits(hidden[wanted])
        rows = [self._progress(row, own, logits) for row, own in zip(step.rows, positions, strict=True)]
        return StepResult(rows, self.model.tally.take())

    def _predicting(self, row: Row) -> list[int]:
        """The row's positions whose logits are needed: to score the prompt's next token, or to choose one."""
        submit, end = self.requests[row.id].submit, row.start + len(row.tokens)
        positions: list[int] = []
        if submit.sampling.prompt_logprobs is not None:
            positions += range(max(row.start, submit.scored), min(end, len(submit.prompt) - 1))
        return [*positions, end - 1] if row.sample else positions

    def _logits(self, hidden: Tensor) -> Iterator[Floats]:
        """One row for each token on rank 0. The other ranks do their part of the work, and get none."""
        for first in range(0, len(hidden), LOGIT_ROWS):
            yield from self.model.logits(hidden[first : first + LOGIT_ROWS]).float().cpu().numpy()

    def _progress(self, row: Row, positions: list[int], all_logits: Iterator[Floats]) -> Progress:
        request, progress = self.requests[row.id], Progress(row.id)
        prompt, sampling = request.submit.prompt, request.submit.sampling
        own = zip(positions, all_logits, strict=False)
        try:
            for position, logits in own:
                if not np.isfinite(logits).all():
                    raise GenerationError("the model's logits are not finite (NaN or infinity)")
                if position + 1 < len(prompt):
                    progress.prompt_scores.append(score(logits, prompt[position + 1], sampling.prompt_logprobs or 0))
                    continue
                progress.tokens.append(request.sampler.choose(logits))
                if sampling.logprobs is not None:
                    progress.scores.append(score(logits, progress.tokens[-1], sampling.logprobs))
        except EngineError as error:
            deque(own, maxlen=0)  # Take the rest of this row's logits, so that the next row gets its own.
            return Progress(row.id, error=Failure.of(error))
        return progress


def _is_out_of_memory(error: Exception) -> bool:
    # torch raises RuntimeError, in other words for a CPU than for a GPU.
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)
