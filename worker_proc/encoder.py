"""A worker whose model is an encoder. Its rows are whole inputs, and it only pools them: nothing is sampled or kept."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.model_task import pooling_modes
from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import KVCache
from vsgl.protocol.messages import (
    CacheSpec,
    Layering,
    ModelInfo,
    Pooling,
    Progress,
    Row,
    Sampling,
    Step,
    StepResult,
    Submit,
)
from vsgl.qwen3.encoder import TextEncoder
from vsgl.qwen3.loader.encoder import load_text_encoder
from vsgl.qwen3.loader.pooler import load_classifier, load_dense_modules
from vsgl.qwen3.pooler import Dense
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.qwen3.weights import Weights
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.choices import CPU, SINGLE_RANK, make_choices
from vsgl.worker_proc.devices import for_encoder
from vsgl.worker_proc.hidden import HiddenStates, token_indices
from vsgl.worker_proc.pool_sizes import count_encoder_pages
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


@torch.inference_mode()
def load_encoder(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device = CPU,
    group: ProcessGroup = SINGLE_RANK,
    pages: int | None = None,
) -> tuple[EncoderRunner, ModelInfo, float]:
    """This also returns the seconds that a step of one token takes."""
    spec = checkpoint.spec
    assert spec.encoder
    choices = make_choices(for_encoder(config, device), checkpoint, device, group)
    kernels = choices.kernels
    weights = Weights(checkpoint, kernels.precision)
    with choices.log_compiling():
        model = load_text_encoder(checkpoint, spec.encoder, weights, kernels, group)
        reranks = choices.purpose.task == "rerank"
        dense = load_classifier(checkpoint, weights, kernels) if reranks else load_dense_modules(checkpoint, kernels)
        pages = pages or count_encoder_pages(config, choices.context_length)
        pass_tokens = PASS_TOKENS * choices.threads if kernels.backend == "cpu" else config.chunked_prefill_size
        runner = EncoderRunner(model, kernels.kv_cache(model.attention_spec, pages), dense, pass_tokens)
        task = Pooling(modes=("cls",) if reranks else pooling_modes(checkpoint))
        for tokens in ([0, 0], [0]):  # Run every kernel once, so that no request has to wait for a compiler.
            row = Row(0, "pool", 0, tokens, [0], sample=False, block_length=len(tokens))
            seconds = runner.run(Step([row], joined=[Submit(0, tokens, Sampling(0, 0), task)])).seconds
    runner.tasks.clear()
    info = choices.model_info([CacheSpec("attention", pages)])
    # The scheduler counts a model's last layer as costing nothing. Here that is the pooling.
    return runner, replace(info, layering=Layering(len(spec.layers) + 1)), seconds
