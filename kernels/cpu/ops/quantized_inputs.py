"""Quantising the inputs of a GEMM over quantised weights, on every call and in the same groups as the weights.

A row is a sequence of groups. Each has the terms that `simd_int.py` names, and then its inputs as int8 or int16, or in
the exact mode as fp32. A group's scale depends on its own inputs alone, which keeps the product batch-invariant.
"""

from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, operation
from vsgl.kernels.cpu.plan.recording import BY_ROW, Value
from vsgl.kernels.cpu.vector.simd import LANES, itemsize, load, load_first, reduce_sum, splat
from vsgl.kernels.cpu.vector.simd_int import (
    INPUT_TERMS,
    SCALE,
    START,
    SUM,
    as_words,
    store_inputs,
    sums_in_int16,
    zero_point,
)
from vsgl.kernels.cpu.vector.simd_math import TINY, largest_magnitude, rounded
from vsgl.kernels.quantized_weight import Layout

# Without a dot product of bytes, a lane keeps two int16 sums. Of each four inputs, the first two go to the first sum.
FIRST_PAIRS = np.tile(np.array([1, 1, 0, 0], np.float32), LANES // 4)


class Groups(NamedTuple):
    """A row's groups, and what their dot products must start from."""

    per_row: int
    size: int
    zero_point: int
    sums_in_int16: int


def quantize_inputs(x: Value, layout: Layout, dtype: np.dtype) -> Value:
    """Record the rounding of x to `dtype`, for weights of this layout."""
    form = layout.format
    row_bytes = layout.groups * 4 * INPUT_TERMS + layout.depth * dtype.itemsize
    x_quants = x.recording.empty(len(x), row_bytes // dtype.itemsize, dtype=dtype)
    bits = 8 * dtype.itemsize
    groups = Groups(layout.groups, form.group_size, zero_point(form, bits), sums_in_int16(form, bits))
    x.recording.add(_quantize_row, len(x), (x, x.shape[1], groups, x_quants), BY_ROW)
    return x_quants


@inlined
def terms_size(x_quants: Pointer) -> int:
    """How many elements of the inputs' type a group's terms take."""
    return 4 * INPUT_TERMS // int(itemsize(x_quants))


@operation
def _quantize_row(row: int, _thread: int, x: Pointer, width: int, groups: Groups, x_quants: Pointer) -> None:
    """Quantise a row to the type of `x_quants`, so that each group's largest magnitude becomes that type's largest."""
    for group in range(groups.per_row):
        start = group * groups.size
        count = min(groups.size, width - start)
        first = load_first(x, row * width + start, count)  # A group is one vector or two.
        second = load_first(x, row * width + start + LANES, count - LANES)
        scale = np.float32(1)
        if itemsize(x_quants) < 4:
            largest = np.float32(127 if itemsize(x_quants) == 1 else 32767)
            scale = np.float32(max(TINY, largest_magnitude(first, second))) / largest
            first = rounded(first, splat(np.float32(1) / scale))
            second = rounded(second, splat(np.float32(1) / scale))
        own = x_quants + (row * groups.per_row + group) * (terms_size(x_quants) + groups.size)
        store_inputs(own, terms_size(x_quants), first)
        if groups.size > LANES:
            store_inputs(own, terms_size(x_quants) + LANES, second)

        total = reduce_sum(first + second)
        terms = as_words(own)
        # The total is not finite if any input is not, and the scale then carries that to the output.
        terms[SCALE] = np.float32(scale + np.float32(0) * total).view(np.int32)
        terms[SUM] = np.float32(scale * total).view(np.int32)
        # A dot product starts from this value, which cancels the zero point that the unpacked codes still have.
        terms[START] = int(np.float32(-groups.zero_point) * total)
        if groups.zero_point and groups.sums_in_int16:  # Each of the lane's two sums then gets its own part of that.
            low = -groups.zero_point * int(reduce_sum((first + second) * load(FIRST_PAIRS, 0)))
            terms[START] = (terms[START] - low) << 16 | low & 0xFFFF
