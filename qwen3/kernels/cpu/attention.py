"""Paged attention that reads K and V where they lie.

A page holds as many slots as a vector has lanes. For one head, its K is stored as [dim, 16 slots],
which is one panel, and its V as panels of [16 slots, 16 dims]. So QK and PV are both `multiply`,
whose rows are the query heads of one KV head, for a few tokens.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numba import intp, prange
from torch import Tensor

from vsgl.protocol.config import PAGE_SIZE
from vsgl.qwen3.batch import Batch
from vsgl.qwen3.kernels import Attend, Heads
from vsgl.qwen3.kernels.cpu.jit import Array, allocating, inlined, parallel_kernel, routine
from vsgl.qwen3.kernels.cpu.pointwise import exp, floats
from vsgl.qwen3.kernels.cpu.simd import (
    LANES,
    as_array,
    at_least,
    first_lanes,
    lane,
    lane_sum,
    load,
    splat,
    store,
    store_one,
)
from vsgl.qwen3.kernels.cpu.tasks import deal, take
from vsgl.qwen3.kernels.cpu.tile import multiply
from vsgl.qwen3.kernels.pool import HostPool

assert PAGE_SIZE == LANES
TASK_ROWS = 24  # Enough to share each page that is read, and few enough that their scores stay in the cache.


class PagedCache:
    def __init__(self, layers: int, pages: int, heads: Heads, dtype: torch.dtype, threads: int) -> None:
        self.heads, self.pages, self.threads = heads, pages, threads
        shape = (2 * layers, pages, heads.kv, math.ceil(heads.dim / LANES) * LANES * PAGE_SIZE)
        self.pool = HostPool(shape, dtype)
        regions = as_array(self.pool.tensor)
        self.layers = list(zip(regions[::2], regions[1::2], strict=True))  # Keys and values.

    def release(self, pages: Sequence[int]) -> None:
        self.pool.release(pages)

    def plan(self, batch: Batch) -> Attend:
        if not 0 <= batch.pages.min() <= batch.pages.max() < self.pages:
            raise IndexError(f"pages from {batch.pages.min()} to {batch.pages.max()} are not all among {self.pages}")
        heads = self.heads
        group = heads.query // heads.kv
        most = max(1, TASK_ROWS // group)
        bounds = batch.bounds.tolist()
        # (first token, tokens, where its row's pages start). A task is one span for one KV head.
        spans = np.array(
            [
                (first, min(most, end - first), pages_at)
                for start, end, pages_at in zip(bounds, bounds[1:], batch.page_bounds.tolist(), strict=False)
                for first in range(start, end, most)
            ]
        )
        # An odd number of vectors, so that the rows of scores do not compete for the same cache sets.
        scores_shape = (int(spans[:, 1].max()) * group, (math.ceil(batch.visible.max() / LANES) | 1) * LANES)
        scores = np.empty((self.threads, *scores_shape), np.float32)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            x = floats(qkv, len(batch.tokens), (heads.query + 2 * heads.kv) * heads.dim).reshape(
                len(qkv), -1, heads.dim
            )
            y = np.empty((len(x), heads.query, heads.dim), np.float32)
            keys, values = self.layers[layer]
            _attend(x, keys, values, batch.slots, batch.visible, batch.pages, spans, scores, y)
            return torch.from_numpy(y.reshape(len(x), -1))

        return attend


@parallel_kernel
def _attend(
    qkv: Array,
    keys: Array,
    values: Array,
    slots: Array,
    visible: Array,
    pages: Array,
    spans: Array,
    scores: Array,
    y: Array,
) -> None:
    _store(qkv, keys, values, slots)
    runs = deal(keys.shape[1] * len(spans), len(scores))
    for thread in prange(len(scores)):
        _run_tasks(qkv, keys, values, visible, pages, spans, scores[thread], y, runs, intp(thread))


@routine
def _store(qkv: Array, keys: Array, values: Array, slots: Array) -> None:
    (tokens, heads, dim), (_, kv_heads, size) = qkv.shape, keys.shape
    for head in range(kv_heads):
        for token in range(tokens):
            page, slot = divmod(slots[token], PAGE_SIZE)
            at = (page * kv_heads + head) * size
            k, v = qkv[token, heads - 2 * kv_heads + head], qkv[token, heads - kv_heads + head]
            for d in range(dim):
                store_one(keys, at + d * PAGE_SIZE + slot, k[d])
            for first in range(0, dim, LANES):
                for d in range(min(LANES, dim - first)):
                    store_one(values, at + first * PAGE_SIZE + slot * LANES + d, v[np.uint64(first + d)])


@allocating
def _run_tasks(
    qkv: Array,
    keys: Array,
    values: Array,
    visible: Array,
    pages: Array,
    spans: Array,
    scores: Array,
    y: Array,
    runs: Array,
    thread: int,
) -> None:
    dim, group = qkv.shape[2], y.shape[1] // keys.shape[1]
    scale = np.float32(1 / math.sqrt(dim))
    queries = np.empty((len(scores), dim), np.float32)
    sums = np.empty((len(scores), values.shape[2] // PAGE_SIZE), np.float32)
    totals = np.empty(len(scores), np.float32)
    while True:
        task = take(runs, thread)
        if task < 0:
            return
        head, span = divmod(task, len(spans))
        first, tokens, table = spans[span, 0], spans[span, 1], pages[spans[span, 2] :]
        rows, seen = tokens * group, visible[first : first + tokens]
        for row in range(rows):
            q = qkv[first + row // group, head * group + row % group]
            for d in range(dim):
                queries[row, d] = q[d] * scale
            sums[row] = 0

        _score(queries, rows, keys, head, table, seen[-1], scores)
        for row in range(rows):
            totals[row] = _exponentiate(scores[row], seen[row // group])
        # What every token sees, together; then each goes on alone. No slot beyond its sight is ever read.
        _weigh(scores, 0, rows, values, head, table, 0, seen[0], sums)
        for token in range(1, tokens):
            _weigh(scores, token * group, group, values, head, table, seen[0], seen[token], sums)

        for row in range(rows):
            out, total = y[first + row // group, head * group + row % group], totals[row]
            for d in range(dim):
                out[d] = sums[row, d] / total


@inlined
def _locate(cache: Array, head: int, table: Array, index: int, end: int) -> tuple[int, int]:
    """Where a head's part of a row's page starts, and how far it is to the next page before position `end`."""
    _, heads, size = cache.shape
    following = table[min(index + 1, (end - 1) // PAGE_SIZE)]
    return (table[index] * heads + head) * size, (following - table[index]) * heads * size


@routine
def _score(queries: Array, rows: int, keys: Array, head: int, table: Array, end: int, scores: Array) -> None:
    dim = queries.shape[1]
    for index in range((end + PAGE_SIZE - 1) // PAGE_SIZE):
        at, ahead = _locate(keys, head, table, index, end)
        outputs = (scores, index * PAGE_SIZE, scores.shape[1])
        multiply(rows, dim, 1, (queries, 0, dim), (keys, at, 0), outputs, False, ahead)


@routine
def _exponentiate(scores: Array, count: int) -> float:
    """Softmax's numerators of the first `count` scores, in place. Returns their sum."""
    last = (count - 1) // LANES * LANES
    peaks = first_lanes(load(scores, last), count - last, splat(-np.inf))
    for i in range(0, last, LANES):
        peaks = at_least(peaks, load(scores, i))
    peak = lane(peaks, 0)
    for i in range(1, LANES):
        peak = max(peak, lane(peaks, i))
    totals = splat(0.0)
    for i in range(0, count, LANES):
        weights = exp(load(scores, i) - splat(peak))
        store(scores, i, weights)
        totals = totals + (weights if i < last else first_lanes(weights, count - last, splat(0.0)))
    total: float = lane_sum(totals)
    return total


@routine
def _weigh(
    scores: Array, row: int, rows: int, values: Array, head: int, table: Array, start: int, end: int, sums: Array
) -> None:
    """Add the values at positions `start` to `end`, each times its score, to some rows of sums."""
    stride, width = scores.shape[1], sums.shape[1]
    while start < end:
        index, slot = divmod(start, PAGE_SIZE)
        depth = min(PAGE_SIZE - slot, end - start)
        at, ahead = _locate(values, head, table, index, end)
        inputs, panels = (scores, row * stride + start, stride), (values, at + slot * LANES, PAGE_SIZE * LANES)
        multiply(rows, depth, width // LANES, inputs, panels, (sums, row * width, width), True, ahead)
        start += depth
