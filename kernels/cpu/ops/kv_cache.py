"""The `cpu` backend's KV cache: its layout, the write of new K and V, and a layer's attention as operations.

A page has as many slots as a vector has lanes, so the cache can hold K and V already packed for the GEMM micro-kernel.
For one KV head, a page's K is one panel of [dim, 16 slots], and its V is dim / 16 panels of [16 slots, 16 dims].
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.jit import Pointer, inlined, operation
from vsgl.kernels.cpu.memory import aligned
from vsgl.kernels.cpu.ops.attention import HEADER, LayerCache, StepWork, attend_span, merge_partials, scratch_floats
from vsgl.kernels.cpu.ops.attention_tasks import cut_attention
from vsgl.kernels.cpu.plan.recording import BY_KV_HEAD, Value, Variable, checked
from vsgl.kernels.cpu.plan.step_plan import Planner
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    Vector,
    as_array,
    fma,
    if_greater,
    itemsize,
    load_first,
    maximum,
    reduce_sum,
    splat,
    store,
)
from vsgl.kernels.cpu.vector.simd_tile import as_inputs_for
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import Attend, AttentionSpec, Heads, Values
from vsgl.protocol.messages import PAGE_SIZE

assert PAGE_SIZE == LANES
# A task has about this many queries: enough to share each page that is read, and few enough to stay in the CPU's cache.
TASK_QUERIES = 48
PARTIALS_BYTES = 64 * 2**20  # Once a step's partial results take this much, its other rows are not split.


class PagedCache:
    def __init__(self, spec: AttentionSpec, pages: int, planner: Planner) -> None:
        self.heads = heads = spec.heads
        self.pages = pages
        self.planner = planner
        self.span_tokens = max(1, TASK_QUERIES // heads.group)
        self.padded_dim = math.ceil(heads.dim / LANES) * LANES
        self.pool = HostPool((2 * spec.layers, pages, heads.kv, self.padded_dim * PAGE_SIZE), spec.kv_dtype)
        self.largest = np.array([torch.finfo(spec.kv_dtype).max], np.float32)
        regions = as_array(self.pool.tensor)
        self.layers = [LayerCache(keys, values) for keys, values in zip(regions[::2], regions[1::2], strict=True)]
        # A step plan serves many steps. What differs between them reaches its operations through these.
        self.slots = Variable()
        self.task_count = Variable()
        self.work = StepWork(block_tables=Variable(), spans=Variable(), members=Variable(), partials=Variable())
        self.partial_bounds = Variable()

    def release(self, pages: Sequence[int]) -> None:
        self.pool.release(pages)

    def plan(self, batch: Batch) -> Attend:
        """The result is for this batch until the next call."""
        batch.check_pages(self.pages)
        heads = self.heads
        partial_bytes = 4 * heads.query * (HEADER + self.padded_dim)
        tasks = cut_attention(batch, self.span_tokens, heads.kv, self.planner.threads, PARTIALS_BYTES // partial_bytes)
        self.slots.content = batch.slots
        self.work.block_tables.content = batch.pages
        self.task_count.content = (len(tasks.spans) - 1) * heads.kv
        self.work.spans.content = tasks.spans
        self.work.members.content = tasks.members
        self.partial_bounds.content = tasks.partial_bounds
        self.work.partials.content = aligned(tasks.partial_bounds[-1] * partial_bytes, np.empty).view(np.float32)
        return self.attend

    def attend(self, layer: int, qkv: Values) -> Values:
        if len(qkv) != len(self.slots.content):
            raise ValueError(f"the batch has {len(self.slots.content)} tokens, but qkv has {len(qkv)}")
        return self.planner.run(self._record, layer, qkv)

    def _record(self, layer: int, qkv: Value) -> Value:
        recording = qkv.recording
        heads = self.heads
        tokens = len(qkv)
        checked(qkv, tokens, heads.qkv_width)
        cache = self.layers[layer]
        # Even this step's K and V are read back from the cache. So they are rounded in the same way whether a token
        # sees them in the same chunk or in a later one.
        recording.add(_store_kv, heads.kv * tokens, (qkv, heads, cache, self.slots, tokens, self.largest), BY_KV_HEAD)
        scratch = recording.scratch(scratch_floats(self.span_tokens * heads.group, self.padded_dim))
        recording.add(attend_span, self.task_count, (qkv, heads, cache, self.work, scratch))
        y = recording.empty(tokens, heads.query * heads.dim)
        merging = (self.work.partials, self.partial_bounds, heads.query, heads.dim, y)
        recording.add(merge_partials, tokens * heads.query, merging)
        return y


@inlined
def _index_in_panel(panel: Pointer, line: int, column: int) -> int:
    if itemsize(as_inputs_for(panel, panel)) == 2:  # In bf16, each two lines are interleaved.
        return (line & ~1) * LANES + 2 * column + (line & 1)
    return line * LANES + column


@inlined
def _nan_beyond(x: Vector, largest: Vector) -> Vector:
    return if_greater(maximum(x, splat(0.0) - x), largest, splat(np.nan), x)


@operation
def _store_kv(
    task: int,
    _thread: int,
    qkv: Pointer,
    heads: Heads,
    cache: LayerCache,
    slots: Pointer,
    tokens: int,
    largest: Pointer,
) -> None:
    """Write one head of a token's K and V to its slot.

    If the cache's type cannot hold them, the slot is spoilt (see `KVCache`), and K is stored as NaN. V is then stored
    as zeros, since attention multiplies the V of masked slots by zero, and a NaN there would reach the earlier tokens
    and the next request to use the page.
    """
    dim = heads.dim
    head, token = divmod(task, tokens)
    page, slot = divmod(slots[token], PAGE_SIZE)
    k = qkv + (token * (heads.query + 2 * heads.kv) + heads.query + head) * dim
    v = k + heads.kv * dim
    zeros = splat(0.0)
    for d in range(0, dim, LANES):
        zeros = fma(_nan_beyond(load_first(k, d, dim - d), splat(largest[0])), splat(0.0), zeros)
        zeros = fma(_nan_beyond(load_first(v, d, dim - d), splat(largest[0])), splat(0.0), zeros)
    zero_or_nan = reduce_sum(zeros)

    offset = (page * heads.kv + head) * -(-dim // LANES) * LANES * PAGE_SIZE
    for d in range(dim):
        store(cache.keys, offset + _index_in_panel(cache.keys, d, slot), k[d] + zero_or_nan)
    for first in range(0, dim, LANES):
        panel = cache.values + (offset + first * PAGE_SIZE)
        for d in range(min(LANES, dim - first)):
            store(panel, _index_in_panel(panel, slot, d), v[first + d] if zero_or_nan == 0 else np.float32(0))
