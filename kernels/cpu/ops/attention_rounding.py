"""Rounding queries, K and V to integers, and writing K and V to a cache of int16 or int8.

Each head of each token is first rotated, which spreads a few large channels over all the others. The same rotation of
a query and a key leaves their product as it was, and that of V is undone on attention's output. The head is then
rounded in units of its own, which are as fine as the sums that it will enter allow.

For one KV head, a page's K is one panel of [dim / 2, 16 slots, 2], and its V is dim / 16 panels of
[8 pairs of slots, 16 dims, 2]. Each is followed by its 16 slots' units, in fp32.
"""

import math

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, operation, routine
from vsgl.kernels.cpu.ops.attention import LayerCache, NewTokens, Queries, padded
from vsgl.kernels.cpu.ops.rotation import rotate, rotation_gain
from vsgl.kernels.cpu.plan.recording import Scratch
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    fma,
    itemsize,
    load,
    maximum,
    pointer_like,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from vsgl.kernels.cpu.vector.simd_math import TINY, rounded
from vsgl.kernels.cpu.vector.simd_pairs import LINE, ROW_HEADER, UNIT, store_rounded
from vsgl.kernels.interface import Heads
from vsgl.protocol.messages import PAGE_SIZE

# A score is at most the product of two lengths, and must fit an int32. That leaves about 12 bits for a typical element.
LONGEST = 46_000
LARGEST_INT16 = 2**15 - 1
LARGEST_VALUE = 2**13 - 1  # The other 18 bits of a sum are for the softmax's numerators.
LARGEST_BYTE = 127


def query_floats(dim: int) -> int:
    return ROW_HEADER + -(-dim // LINE) * LANES


@inlined
def units_of(page: Pointer, dim: int, floats: Pointer) -> Pointer:
    """The units of a page's slots. `floats` is any pointer to fp32."""
    return pointer_like(floats, page + dim * PAGE_SIZE)


@routine
def _choose_unit(x: Pointer, dim: int, largest: int) -> float:
    """The finest unit that keeps x within the limits on its length and its elements. It is NaN if x is not finite."""
    squares = splat(0.0)
    peaks = splat(0.0)
    for d in range(0, dim, LANES):
        values = load(x, d)
        squares = fma(values, values, squares)
        peaks = maximum(peaks, maximum(values, splat(0.0) - values))
    length = math.sqrt(reduce_sum(squares))
    return max(TINY, reduce_max(peaks) / largest, length / LONGEST) + 0 * length


@routine
def _round_in_place(x: Pointer, dim: int, unit: float) -> None:
    """What is not finite becomes zeros. Its unit, which is NaN, tells of it."""
    for d in range(0, dim, LANES):
        store(x, d, splat(0.0) if math.isnan(unit) else rounded(load(x, d), splat(1 / unit)))


@operation
def store_kv(
    task: int, thread: int, new: NewTokens, heads: Heads, cache: LayerCache, queries: Queries, scratch: Scratch
) -> None:
    """Write one head of a token's K and V to its slot, and round the queries that share that head."""
    dim = padded(heads.dim)
    head, token = divmod(task, new.length)
    qkv = new.qkv + token * (heads.query + 2 * heads.kv * new.has_kv) * heads.dim
    x = scratch.floats + thread * scratch.size
    group = heads.query // heads.kv
    for query in range(head * group, (head + 1) * group):
        rotate(qkv + query * heads.dim, heads.dim, x)
        unit = _choose_unit(x, dim, LARGEST_INT16)
        row = queries.rows + (token * heads.query + query) * queries.size
        row[UNIT] = unit / (rotation_gain(dim) * math.sqrt(heads.dim))
        for d in range(0, dim, LANES):
            store_rounded(row, d, load(x, d), splat(1 / unit))
    if not new.has_kv:
        return

    has_bytes = itemsize(cache.keys) == 1
    page, slot = divmod(new.slots[token], PAGE_SIZE)
    keys = cache.keys + (page * heads.kv + head) * cache.head_size
    rotate(qkv + (heads.query + head) * heads.dim, heads.dim, x)
    key_unit = _choose_unit(x, dim, LARGEST_BYTE if has_bytes else LARGEST_INT16)
    _round_in_place(x, dim, key_unit)
    for pair in range(dim // 2):
        keys[pair * LINE + 2 * slot] = np.int32(x[2 * pair])
        keys[pair * LINE + 2 * slot + 1] = np.int32(x[2 * pair + 1])

    values = cache.values + (page * heads.kv + head) * cache.head_size
    rotate(qkv + (heads.query + heads.kv + head) * heads.dim, heads.dim, x)
    value_unit = _choose_unit(x, dim, LARGEST_BYTE if has_bytes else LARGEST_VALUE)
    _round_in_place(x, dim, value_unit)
    for first in range(0, dim, LANES):
        line = values + (first * PAGE_SIZE + slot // 2 * LINE + slot % 2)
        for d in range(LANES):
            line[2 * d] = np.int32(x[first + d])

    # A slot is spoilt (see `KVCache`) through the unit of its key, which makes the scores for it NaN.
    units_of(keys, dim, x)[slot] = key_unit + 0 * value_unit
    units_of(values, dim, x)[slot] = value_unit
