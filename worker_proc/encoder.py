"""A worker whose model is an encoder. Its rows are whole inputs, and it only pools them: nothing is sampled or kept."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import KVCache
from vsgl.protocol.messages import Progress, Row, Step, StepResult
from vsgl.qwen3.encoder import TextEncoder
from vsgl.qwen3.pooler import Dense
from vsgl.worker_proc.hidden import HiddenStates, token_indices
from vsgl.worker_proc.pooling import PoolTask, pool_rows

# An encoder's weights are small, so a pass gains more from keeping its activations in the CPU's caches than from having
# many rows. It has this many tokens for each thread.
PASS_TOKENS = 128


@dataclass
class EncoderRunner:
    model: TextEncoder
    cache: KVCache
    dense: Sequence[Dense]
    pass_tokens: int
    tasks: dict[int, PoolTask] = field(default_factory=dict)
    paused: dict[int, Tensor] = field(default_factory=dict)  # By request id, the activations of a layered row.

    @torch.inference_mode()
    def run(self, step: Step) -> StepResult:
        started = time.perf_counter()
        for pages in step.release.values():
            self.cache.release(pages)
        for request_id in step.left:
            del self.tasks[request_id]
            self.paused.pop(request_id, None)
        self.tasks |= {submit.id: PoolTask(submit) for submit in step.joined}
        if not step.rows:
            self.model.kernels.release_scratch()
        progress: dict[int, Progress] = {}
        for rows in pack([row for row in step.rows if not row.is_layered], self.pass_tokens):
            progress |= self._run_pass(rows)
        for row in step.rows:
            if row.is_layered:
                progress |= self._run_pass([row], self.paused.pop(row.id, None))
        return StepResult([progress[row.id] for row in step.rows], seconds=time.perf_counter() - started)

    def _run_pass(self, rows: list[Row], residual: Tensor | None = None) -> dict[int, Progress]:
        types = np.concatenate([np.arange(row.end) >= (self.tasks[row.id].spec.second_text or row.end) for row in rows])
        if (row := rows[0]).end_layer:
            self.paused[row.id] = self.model.forward(Batch.of(rows), types.astype(np.int64), self.cache, residual)
            return {row.id: Progress(row.id)}
        outputs = token_indices(rows, {row.id: self.tasks[row.id].pooled_positions(row) for row in rows})
        values = self.model.forward(Batch.of(rows, outputs), types.astype(np.int64), self.cache, residual)
        return pool_rows(HiddenStates(rows, outputs, values), rows, self.tasks, self.dense)


def pack(rows: list[Row], tokens: int) -> list[list[Row]]:
    """Fill passes with up to so many tokens, longest row first. Full ones have few sizes, so their plans are reused."""
    passes: list[list[Row]] = []
    room: list[int] = []
    for row in sorted(rows, key=lambda row: -row.end):
        index = next((index for index, left in enumerate(room) if left >= row.end), len(passes))
        if index == len(passes):
            passes.append([])
            room.append(tokens)
        passes[index].append(row)
        room[index] -= row.end
    return passes
