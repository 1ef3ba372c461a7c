"""Running one step: the forward pass, logits for the tokens that need them, and sampling."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vsgl.protocol.calls import Failure
from vsgl.protocol.child import log
from vsgl.protocol.errors import EngineError, GenerationError
from vsgl.protocol.messages import Progress, Row, Step, StepResult
from vsgl.qwen3.batch import Batch
from vsgl.qwen3.kernels import KVCache
from vsgl.qwen3.model import Decoder
from vsgl.worker_proc.decode import Continuer
from vsgl.worker_proc.denoise import Denoiser
from vsgl.worker_proc.device_sampler import choose_all
from vsgl.worker_proc.graphs import DecodeGraphs
from vsgl.worker_proc.sampler import Floats

LOGIT_ROWS = 64  # At a time: a whole prompt's logits would take gigabytes.
NOT_FINITE = "the model's logits are not finite (NaN or infinity)"


class Chooser(Protocol):
    """What a worker keeps of one request."""

    def positions(self, row: Row) -> list[int]:
        """Those of the row whose logits it needs. Every rank must give the same answer."""

    def progress(self, row: Row, logits_at: Iterator[tuple[int, Floats]]) -> Progress: ...


class Runner:
    def __init__(self, model: Decoder, cache: KVCache, checkpoint: Path, alone: bool) -> None:
        self.model, self.cache, self.checkpoint, self.alone = model, cache, checkpoint, alone
        self.requests: dict[int, Chooser] = {}
        self.graphs: DecodeGraphs | None = None
        self.samples_on_device = False

    @torch.inference_mode()
    def run(self, step: Step) -> StepResult:
        for request_id in step.left:
            del self.requests[request_id]
        for submit in step.joined:
            plan = submit.sampling.denoising
            self.requests[submit.id] = Denoiser(submit, plan) if plan else Continuer(submit, self.checkpoint)
        self.cache.release(step.release)
        try:
            return self._run_rows(step.rows) if step.rows else StepResult([])
        except (MemoryError, RuntimeError) as error:
            # With peers, they are waiting for this rank in a collective, and only a restart can free them.
            if not self.alone or not _is_out_of_memory(error):
                raise
            log.warning("a step of %d tokens ran out of memory", sum(len(row.tokens) for row in step.rows))
            self.model.tally.take()
            return StepResult([], out_of_memory=True)

    def _run_rows(self, rows: list[Row]) -> StepResult:
        if self.graphs and self.graphs.fits(rows):
            hidden = self.graphs.forward(rows)
        else:
            hidden = self.model.forward(Batch.of(rows), self.cache)
        done = self._choose_on_device(rows, hidden) if self.samples_on_device else {}
        positions = [[] if row.id in done else self.requests[row.id].positions(row) for row in rows]
        logits = self._logits(_select(hidden, rows, positions))
        results = [
            done.get(row.id) or self._progress(row, zip(own, logits, strict=False))
            for row, own in zip(rows, positions, strict=True)
        ]
        return StepResult(results, self.model.tally.take())

    def _choose_on_device(self, rows: list[Row], hidden: Tensor) -> dict[int, Progress]:
        """For the rows that need a token and nothing else of their logits."""
        plain = {
            row.id: request
            for row in rows
            if row.sample and isinstance(request := self.requests[row.id], Continuer) and request.needs_only_tokens
        }
        done = {request_id: Progress(request_id) for request_id in plain}
        last = [[row.start + len(row.tokens) - 1] * (row.id in plain) for row in rows]
        if plain and len(logits := self.model.logits(_select(hidden, rows, last))):
            for request_id, token in zip(plain, choose_all(logits, list(plain.values())), strict=True):
                if token is None:
                    done[request_id] = Progress(request_id, error=Failure.of(GenerationError(NOT_FINITE)))
                else:
                    done[request_id].tokens.append(plain[request_id].take(token))
        return done

    def _logits(self, hidden: Tensor) -> Iterator[Floats]:
        """One row for each token on rank 0. The other ranks do their part of the work, and get none."""
        for first in range(0, len(hidden), LOGIT_ROWS):
            yield from self.model.logits(hidden[first : first + LOGIT_ROWS]).float().cpu().numpy()

    def _progress(self, row: Row, logits_at: Iterator[tuple[int, Floats]]) -> Progress:
        try:
            return self.requests[row.id].progress(row, map(_finite, logits_at))
        except EngineError as error:
            deque(logits_at, maxlen=0)  # Take the rest of this row's logits, so that the next row gets its own.
            return Progress(row.id, error=Failure.of(error))


def _select(hidden: Tensor, rows: list[Row], positions: list[list[int]]) -> Tensor:
    wanted, first = [], 0
    for row, own in zip(rows, positions, strict=True):
        wanted += [first + position - row.start for position in own]
        first += len(row.tokens)
    return hidden if len(wanted) == len(hidden) else hidden[wanted]


def _finite(logits_at: tuple[int, Floats]) -> tuple[int, Floats]:
    if not (np.isfinite(logits_at[1].max()) and np.isfinite(logits_at[1].min())):
        raise GenerationError(NOT_FINITE)
    return logits_at


def _is_out_of_memory(error: Exception) -> bool:
    # torch raises RuntimeError, in other words for a CPU than for a GPU.
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)
