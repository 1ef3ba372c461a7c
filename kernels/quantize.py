"""Rounding float weights to 8, 5 or 4 bits, for `--quantization`. It runs on the host, whatever the backend.

At 8 bits, a group of 32 weights has one fp16 scale, which takes its largest magnitude to 127.

With fewer bits each level counts, so a group also has an offset, and a search finds the pair that fits it best. Two
floats for each group would cost another bit a weight. So they are rounded in turn: each is a signed byte, times an fp16
that the eight groups of a superblock share. The codes are chosen last, against the scales as they will be stored.
"""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor
from torch.nn import functional

from vsgl.kernels.cpu.jit import Array, inlined, kernel
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    fma,
    if_greater,
    lane,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_ints,
)
from vsgl.kernels.cpu.vector.simd_math import TINY, largest_magnitude, rounded
from vsgl.kernels.quantized_weight import GROUP_SIZE, SUPERBLOCK, Format, Layout, QuantizedWeight, Quants

SPAN = SUPERBLOCK // GROUP_SIZE
# The search moves each end of a group's range inwards by one of these fractions of a level. That makes 16 candidates,
# and each has a lane.
NARROWINGS = np.array([-0.2, 0.1, 0.4, 0.7], np.float32)
LOW_NARROWINGS = NARROWINGS.repeat(4)
HIGH_NARROWINGS = np.tile(NARROWINGS, 4)
LANE_NUMBERS = np.arange(LANES, dtype=np.float32)


def quantize(shape: tuple[int, int], read_rows: Callable[[slice], Tensor], bits: int) -> QuantizedWeight:
    """`read_rows` gives the floats of some rows. They are read, and rounded, only when a backend asks for them."""
    depth = math.ceil(shape[1] / GROUP_SIZE) * GROUP_SIZE  # Zeros fill up the last group.
    is_narrow = bits < 8
    layout = Layout(Format(bits, has_offsets=is_narrow, has_subscales=is_narrow), depth, SPAN if is_narrow else 1)

    def read(rows: slice) -> Quants:
        weights = functional.pad(read_rows(rows).float(), (0, depth - shape[1])).contiguous().numpy()
        codes = np.empty(weights.shape, np.uint8)
        scales = np.empty((len(weights), layout.superblocks, layout.format.terms), np.float32)
        subscales = np.empty((len(weights), layout.groups, 2 * is_narrow), np.int8)
        if is_narrow:
            _round_with_offsets(weights, 2.0**bits - 1, codes, scales, subscales)
        else:
            _round_to_bytes(weights, codes, scales)
        return Quants(codes, scales.astype(np.float16), subscales)

    return QuantizedWeight(shape, layout, read)


@inlined
def _nearest_fp16(x: float) -> float:
    """An fp16 has 11 significant bits, and none below 2^-24. Not every CPU has an instruction for this."""
    last_place = math.ldexp(1.0, max(math.frexp(x)[1] - 11, -24))
    return float(np.rint(x / last_place) * last_place)


@inlined
def _store_codes(weights: Array, start: int, scale: float, offset: float, top: float, codes: Array) -> None:
    """Give each weight of a group the code from 0 to `top` that brings scale * code + offset nearest to it."""
    multiplier = splat(1 / max(scale, TINY))
    for i in range(start, start + GROUP_SIZE, LANES):
        nearest = rounded(load(weights, i) - splat(offset), multiplier)
        store_ints(codes, i, minimum(maximum(nearest, splat(0.0)), splat(top)))


@kernel
def _round_to_bytes(weights: Array, codes: Array, scales: Array) -> None:
    for group in range(scales.size):
        start = group * GROUP_SIZE
        first = load(weights, start)
        second = load(weights, start + LANES)
        zero_or_nan = reduce_sum((first + second) * splat(0.0))  # A weight that is not finite must spoil its group.
        scale = _nearest_fp16(largest_magnitude(first, second) / 127)
        store(scales, group, scale + zero_or_nan)
        _store_codes(weights, start, scale, -128 * scale, 255, codes)


@kernel
def _round_with_offsets(weights: Array, top: float, codes: Array, scales: Array, subscales: Array) -> None:
    rows, depth = weights.shape
    groups = depth // GROUP_SIZE
    fits = np.empty((SPAN, 2), np.float32)  # The best scale and offset of each group of a superblock.
    scratch = np.empty(2 * GROUP_SIZE, np.float32)
    for row in range(rows):
        for first in range(0, groups, SPAN):
            count = min(SPAN, groups - first)
            start = row * depth + first * GROUP_SIZE
            for group in range(count):
                fits[group, 0], fits[group, 1] = _fit_group(weights, start + group * GROUP_SIZE, top, scratch)
            for term in range(2):
                largest = 0.0
                for group in range(count):
                    largest = np.maximum(largest, abs(fits[group, term]))  # Unlike `max`, this keeps a NaN.
                unit = _nearest_fp16(largest / 127)
                scales[row, first // SPAN, term] = unit
                for group in range(count):
                    byte = max(-127.0, min(127.0, np.rint(fits[group, term] / max(unit, TINY))))
                    subscales[row, first + group, term] = byte
                    fits[group, term] = unit * byte
            for group in range(count):
                _store_codes(weights, start + group * GROUP_SIZE, fits[group, 0], fits[group, 1], top, codes)


@inlined
def _fit_group(weights: Array, start: int, top: float, scratch: Array) -> tuple[float, float]:
    """Find a group's scale and offset.

    Each candidate range gives a set of codes, and least squares gives the best line through those. The candidate with
    the least error wins. A large weight's error counts for more. If all counted equally, the search would clip the
    large weights, and the model would do worse than with no search at all.
    """
    zero = splat(0.0)
    first = load(weights, start)
    second = load(weights, start + LANES)
    lowest = -reduce_max(zero - minimum(first, second))
    step = (reduce_max(maximum(first, second)) - lowest) / top
    root_mean_square = splat(math.sqrt(reduce_sum(fma(first, first, second * second)) / GROUP_SIZE) + 1e-12)
    for half, values in enumerate((first, second)):
        importance = maximum(values, zero - values) + root_mean_square
        store(scratch, half * LANES, importance)
        store(scratch, GROUP_SIZE + half * LANES, importance * values)
    total = reduce_sum(load(scratch, 0) + load(scratch, LANES))
    mean_weight = splat(reduce_sum(load(scratch, GROUP_SIZE) + load(scratch, GROUP_SIZE + LANES)) / total)

    low = fma(load(LOW_NARROWINGS, 0), splat(step), splat(lowest))
    levels = splat(top) - load(LOW_NARROWINGS, 0) - load(HIGH_NARROWINGS, 0)
    multiplier = splat(top) / (levels * splat(step) + splat(TINY))
    # With i a weight's importance, c its code and w its value, these are the sums of i * c, i * c * c and i * c * w.
    sum_c = sum_cc = sum_cw = zero
    flat = weights.flat
    for k in range(GROUP_SIZE):
        code = minimum(maximum(rounded(splat(flat[start + k]) - low, multiplier), zero), splat(top))
        weighted_code = code * splat(scratch[k])
        sum_c = sum_c + weighted_code
        sum_cc = fma(weighted_code, code, sum_cc)
        sum_cw = fma(code, splat(scratch[GROUP_SIZE + k]), sum_cw)
    mean_code = sum_c / splat(total)
    covariance = sum_cw - sum_c * mean_weight
    scale = covariance / maximum(sum_cc - sum_c * mean_code, splat(total * 1e-3))
    fit = covariance * scale  # The error is a constant minus this, so the largest fit is the best.
    best = int(reduce_max(if_greater(splat(reduce_max(fit)), fit, zero, load(LANE_NUMBERS, 0))))
    return lane(scale, best), lane(mean_weight - scale * mean_code, best)
