"""The `cpu` backend's KV cache: its pool, and a layer's attention as operations.

A page has as many slots as a vector has lanes, so the cache can hold K and V already packed as a micro-kernel's panels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.jit import Array
from vsgl.kernels.cpu.memory import aligned
from vsgl.kernels.cpu.ops import attention_amx, attention_float, attention_integer, attention_rounding
from vsgl.kernels.cpu.ops.attention import (
    HEADER,
    LayerCache,
    NewTokens,
    Queries,
    Sinks,
    StepWork,
    merge_partials,
    scratch_floats,
)
from vsgl.kernels.cpu.ops.attention_tasks import cut_attention
from vsgl.kernels.cpu.ops.pointwise import take_rows
from vsgl.kernels.cpu.plan.recording import BY_KV_HEAD, Value, Variable, checked
from vsgl.kernels.cpu.plan.step_plan import Planner
from vsgl.kernels.cpu.vector.simd import LANES, as_array
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import Attend, AttentionSpec, Values
from vsgl.protocol.messages import PAGE_SIZE

assert PAGE_SIZE == LANES
PARTIALS_BYTES = 64 * 2**20  # Once a step's partial results take this much, its other rows are not split.


@dataclass(frozen=True)
class Arithmetic:
    """How one kind of cache is written and read."""

    store_kv: Callable[..., None]
    attend_span: Callable[..., None]
    query_floats: Callable[[int], int]
    spare_floats: Callable[[int, int], int]
    is_rotated: bool
    # A task has about this many queries: enough to share each page that is read, and few enough to stay in the cache.
    task_queries: int = 48


FLOATS = Arithmetic(
    attention_float.store_kv,
    attention_float.attend_span,
    attention_float.query_floats,
    attention_float.spare_floats,
    is_rotated=False,
)
INTEGERS = Arithmetic(
    attention_rounding.store_kv,
    attention_integer.attend_span,
    attention_rounding.query_floats,
    attention_integer.spare_floats,
    is_rotated=True,
)
INTEGERS_ON_AMX = replace(
    INTEGERS, attend_span=attention_amx.attend_span, spare_floats=attention_amx.spare_floats, task_queries=192
)


def _choose_arithmetic(spec: AttentionSpec, uses_amx: bool) -> Arithmetic:
    if spec.kv_dtype.is_floating_point:
        return FLOATS
    return INTEGERS_ON_AMX if uses_amx and spec.heads.dim % attention_amx.DEPTH == 0 else INTEGERS


class PlannedTasks:
    """The variables through which a step plan finds attention's tasks, for the tokens that attend in a layer."""

    def __init__(self) -> None:
        self.count = Variable()
        self.work = StepWork(block_tables=Variable(), spans=Variable(), members=Variable(), partials=Variable())
        self.partial_bounds = Variable()


class PagedCache:
    def __init__(self, spec: AttentionSpec, pages: int, planner: Planner) -> None:
        self.heads = heads = spec.heads
        self.window = spec.window
        self.pages = pages
        self.planner = planner
        self.padded_dim = math.ceil(heads.dim / LANES) * LANES
        self.arithmetic = _choose_arithmetic(spec, planner.uses_amx)
        self.span_tokens = max(1, self.arithmetic.task_queries // heads.group)
        head_size = (self.padded_dim + spec.unit_bytes // spec.kv_dtype.itemsize) * PAGE_SIZE
        self.pool = HostPool((2 * spec.layers, pages, heads.kv, head_size), spec.kv_dtype)
        regions = as_array(self.pool.tensor)
        self.layers = [LayerCache(k, v, head_size) for k, v in zip(regions[::2], regions[1::2], strict=True)]
        # A step plan serves many steps. What differs between them reaches its operations through these.
        self.slots = Variable()
        self.all_tokens = PlannedTasks()
        self.output_tokens = PlannedTasks()

    def release(self, pages: Sequence[int]) -> None:
        self.pool.release(pages)

    def view(self, page: int) -> Tensor:
        return self.pool.tensor[:, page]

    def plan(self, batch: Batch) -> Attend:
        """The result is for this batch until the next call."""
        batch.check_pages(self.pages)
        self.slots.content = batch.slots
        self._cut(batch, self.all_tokens)
        if not batch.outputs_all:
            self._cut(batch.of_outputs(), self.output_tokens)
        return self.attend

    def _cut(self, batch: Batch, planned: PlannedTasks) -> None:
        heads = self.heads
        partial_bytes = 4 * heads.query * (HEADER + self.padded_dim)
        most = PARTIALS_BYTES // partial_bytes
        tasks = cut_attention(batch, self.window, self.span_tokens, heads.kv, self.planner.threads, most)
        planned.count.content = (len(tasks.spans) - 1) * heads.kv
        planned.partial_bounds.content = tasks.partial_bounds
        planned.work.block_tables.content = batch.pages
        planned.work.spans.content = tasks.spans
        planned.work.members.content = tasks.members
        planned.work.partials.content = aligned(tasks.partial_bounds[-1] * partial_bytes, np.empty).view(np.float32)

    def attend(self, layer: int, qkv: Values, outputs: Values | None = None, sinks: Values | None = None) -> Values:
        has_kv = qkv.shape[1] != self.heads.query_width
        if len(qkv) != (tokens := len(self.slots.content if has_kv or outputs is None else outputs)):
            raise ValueError(f"the batch has {tokens} tokens, but qkv has {len(qkv)}")
        return self.planner.run(self._record, layer, qkv, outputs, sinks)

    def _record(self, layer: int, qkv: Value, outputs: Value | None, sinks: Value | Array | None) -> Value:
        recording = qkv.recording
        heads = self.heads
        tokens = len(qkv)
        has_kv = qkv.shape[1] != heads.query_width
        checked(qkv, tokens, heads.qkv_width if has_kv else heads.query_width)
        cache = self.layers[layer]
        arithmetic = self.arithmetic
        query_size = arithmetic.query_floats(heads.dim)
        queries = Queries(recording.empty(tokens, heads.query * query_size), query_size)
        # Even this step's K and V are read back from the cache. So they are rounded in the same way whether a token
        # sees them in the same chunk or in a later one.
        new = NewTokens(qkv, self.slots, tokens, int(has_kv))
        storing = (new, heads, cache, queries, recording.scratch(self.padded_dim))
        recording.add(arithmetic.store_kv, heads.kv * tokens, storing, BY_KV_HEAD)
        tasks = self.all_tokens if outputs is None else self.output_tokens
        if outputs is not None and has_kv:
            tokens = len(outputs)
            queries = Queries(take_rows(queries.rows, outputs), query_size)
        rows = self.span_tokens * heads.group
        size = scratch_floats(rows, self.padded_dim, query_size) + arithmetic.spare_floats(rows, self.padded_dim)
        scratch = recording.scratch(math.ceil(size / LANES) * LANES)
        recording.add(arithmetic.attend_span, tasks.count, (queries, heads, cache, tasks.work, scratch))
        y = recording.empty(tokens, heads.query * heads.dim)
        scores = np.empty(0, np.float32) if sinks is None else checked(sinks, heads.query)
        is_rotated = int(arithmetic.is_rotated)
        merging = (tasks.work.partials, tasks.partial_bounds, heads, is_rotated, Sinks(scores, len(scores)), y)
        recording.add(merge_partials, tokens * heads.query, merging)
        return y
