"""Decode steps as CUDA graphs: launching a step's hundreds of kernels from Python takes longer than running them.

A graph replays fixed shapes at fixed addresses. So there is one for each of a few batch sizes, a step is padded
to the next size, and its inputs are copied into the graph's own buffers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Attend, KVCache
from vsgl.protocol.messages import PAGE_SIZE, ModelInfo, Row
from vsgl.qwen3.model import Decoder, ImageInputs
from vsgl.qwen3.moe import needs_host_routes
from vsgl.runtime.config import EngineConfig

LARGEST_GRAPH = 512  # A step with more rows than this is long enough to hide its launches.
INDICES_PER_ROW = 5  # Beside its pages, attention reads a decode row's slot, its visible length and its span of three.


class CapturableCache(KVCache, Protocol):
    def plan(self, batch: Batch, fixed: Tensor | None = None) -> Attend:
        """This is `KVCache.plan`, but it writes the step's indices into `fixed`, where a graph can find them."""


def can_capture(info: ModelInfo, config: EngineConfig) -> bool:
    """A graph cannot hold expert routes that pass through the host, nor the `torch` backend's recurrent kernels.

    A diffusion model has no decode steps.
    """
    routes_on_host = info.experts and needs_host_routes(config)
    return info.backend == "triton" and not (
        config.no_compile or routes_on_host or info.cache_size("state") or info.diffusion
    )


def bucket_sizes(max_rows: int) -> list[int]:
    sizes = [size for size in (1, 2, 4, 8, 16, *range(32, LARGEST_GRAPH + 1, 32)) if size < max_rows]
    return [*sizes, max_rows] if max_rows <= LARGEST_GRAPH else sizes


class DecodeGraphs:
    def __init__(
        self, model: Decoder, cache: CapturableCache, spare_page: int, max_rows: int, context_length: int
    ) -> None:
        """The padding's KV is written to `spare_page`, which the scheduler must not know of."""
        self.model = model
        self.cache = cache
        self.sizes = bucket_sizes(max_rows)
        self.padding = Row(-1, "decode", 0, [0], [spare_page], sample=False)
        largest = self.sizes[-1]
        device = model.kernels.device
        row_indices = INDICES_PER_ROW + math.ceil(context_length / PAGE_SIZE)
        self.indices = torch.zeros(largest * row_indices, dtype=torch.int64, device=device)
        self.inputs = model.embed(Batch.of([self.padding] * largest))
        memory_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # The largest graph is captured first, so that the others fit in its memory.
        self.replays = {size: self._capture(size, memory_pool) for size in reversed(self.sizes)}
        model.expert_counters.take()

    def forward(
        self,
        rows: Sequence[Row],
        outputs: Sequence[int],
        residual: Tensor | None = None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        """Replay a graph if there is one for this step. The next call overwrites the result.

        A decode row always samples, so in such a step every token is an output.
        """
        if len(rows) > self.sizes[-1] or any(row.kind != "decode" or row.adapter for row in rows):
            return self.model.forward(Batch.of(rows, outputs), self.cache, residual=residual, images=images)
        size = next(size for size in self.sizes if size >= len(rows))
        batch = Batch.of([*rows, *[self.padding] * (size - len(rows))])
        # The padding's positions do not matter, so it repeats the rows'.
        images = images and replace(images, positions=images.positions.take(range(size), axis=0, mode="wrap"))
        for buffer, values in zip(self.inputs, self.model.embed(batch, images=images), strict=True):
            buffer[:size] = values
        self.cache.plan(batch, self.indices)
        counters = self.model.expert_counters
        if len(counters.load):
            counters.padding.fill_(size - len(rows))
        return self.replays[size]()[: len(rows)]

    def _capture(self, size: int, memory_pool: Any) -> Callable[[], Tensor]:
        attend = self.cache.plan(Batch.of([self.padding] * size), self.indices)
        x, rotation = (buffer[:size] for buffer in self.inputs)

        def run() -> Tensor:
            return self.model.kernels.run(self.model.run_layers, x, rotation, attend)

        # On a CPU there is no graph, but the padding and the buffers are the same, so tests can check those.
        return run if memory_pool is None else _record(run, memory_pool)


def _record(run: Callable[[], Tensor], memory_pool: Any) -> Callable[[], Tensor]:  # Only on a GPU.
    run()  # This compiles the kernels, which must not happen during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
        hidden = run()

    def replay() -> Tensor:
        graph.replay()
        return hidden

    return replay
