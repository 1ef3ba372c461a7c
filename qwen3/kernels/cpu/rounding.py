"""Rounding weights to 8 or 4 bits with a scale for each group, and inputs to 16 bits with a scale for each row."""

import numpy as np

from vsgl.qwen3.kernels.cpu.integers import GROUP
from vsgl.qwen3.kernels.cpu.jit import Array, inlined, kernel, routine
from vsgl.qwen3.kernels.cpu.simd import (
    LANES,
    Vector,
    at_least,
    at_most,
    fma,
    if_greater,
    lane,
    lane_sum,
    load,
    splat,
    store,
    store_one,
)

WHOLE = 1.5 * 2**23  # Adding it and taking it away rounds to a whole number.
TINY = 1e-30
# Where a group's largest weight may land. Each is tried, since with few levels some fit the others much better.
REACHES = {8: np.array([127], np.float32), 4: np.array([7, 7.4, 7.7, 8, 8.3, 8.6, 9], np.float32)}


@kernel
def round_weights(panels: Array, bits: int, reaches: Array, blocks: Array) -> None:
    """[panels, inputs, 16] floats -> [panels, groups, 16 fp16 scales and then word vectors], which must be zeros."""
    fields, lowest = 16 // bits, splat(-(2 ** (bits - 1)))
    levels = np.empty(LANES, np.float32)
    for block in range(blocks.shape[0] * blocks.shape[1]):
        first, words = block * GROUP * LANES, blocks[block // blocks.shape[1], block % blocks.shape[1]]
        inverse, scale = _fit(panels, first, lowest, reaches)
        for column in range(LANES):
            store_one(words, column, lane(scale, column))
        for k in range(GROUP):
            store(levels, 0, _level(load(panels, first + k * LANES), inverse, lowest))
            vector, field = divmod(k // 2, fields)
            at, shift = np.uint64(LANES + vector * 2 * LANES + k % 2), 16 - bits * (field + 1)
            for column in range(LANES):
                words[at + np.uint64(2 * column)] |= (np.int32(levels[column]) & ((1 << bits) - 1)) << shift


@inlined
def _level(weight: Vector, inverse: Vector, lowest: Vector) -> Vector:
    return at_most(at_least(fma(weight, inverse, splat(WHOLE)) - splat(WHOLE), lowest), splat(-1.0) - lowest)


@inlined
def _fit(panels: Array, first: int, lowest: Vector, reaches: Array) -> tuple[Vector, Vector]:
    """What to multiply a group's weights by, and the scale that brings their levels back with the least error.

    Each error counts by its weight's size. An even count clips large weights, and does worse than no search at all.
    """
    zero, top, bottom = splat(0.0), splat(TINY), splat(-TINY)
    for k in range(GROUP):
        weight = load(panels, first + k * LANES)
        top, bottom = at_least(weight, top), at_most(weight, bottom)
    largest = if_greater(top, zero - bottom, top, bottom)  # It goes to the negative side, which has a level more.
    best, best_inverse, best_scale = splat(-1.0), zero, zero
    for reach in reaches:
        inverse, products, squares = splat(-reach) / largest, zero, splat(TINY)
        for k in range(GROUP):
            weight = load(panels, first + k * LANES)
            level = _level(weight, inverse, lowest)
            counted = level * at_least(weight, zero - weight)
            products, squares = fma(counted, weight, products), fma(counted, level, squares)
        scale = products / squares
        fit = products * scale
        best_inverse = if_greater(best, fit, best_inverse, inverse)
        best, best_scale = if_greater(best, fit, best, fit), if_greater(best, fit, best_scale, scale)
    return best_inverse, best_scale


@routine
def round_row(x: Array, levels: Array) -> float:
    """Returns the scale, which is not finite if any input is not. The length is a multiple of 16."""
    zero = peaks = poison = splat(0.0)
    for i in range(0, len(x), LANES):
        peaks, poison = at_least(at_least(peaks, load(x, i)), zero - load(x, i)), fma(load(x, i), zero, poison)
    peak = np.float32(TINY)
    for i in range(LANES):
        peak = max(peak, lane(peaks, i))
    inverse = np.float32(32767) / peak
    for i in range(len(x)):
        levels[i] = np.int32(np.rint(x[i] * inverse))
    scale: float = np.float32(1) / inverse + lane_sum(poison)
    return scale
