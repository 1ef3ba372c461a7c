"""`simd`'s integer side: the sums of one group of quantised weights, for a tuple of rows.

A word vector is 32 int16: for each of a panel's 16 columns, a pair of neighbouring inputs. Each word holds two 8-bit
or four 4-bit fields, which are the weights of successive pairs, from the top bits down.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.qwen3.kernels.cpu.simd import (
    FLOATS,
    I32,
    INTS,
    LANES,
    emit_fma,
    emit_prefetch,
    emit_splat,
    emits,
    ints,
    pointer,
    row_pointers,
)

GROUP = 32  # Inputs that share a scale.
I16, I64 = ir.IntType(16), ir.IntType(64)
WORDS, WIDE_WORDS = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES)


def _field(builder: Any, words: Any, index: int, fields: int) -> Any:
    bits = 16 // fields
    to_top, to_bottom = (ir.Constant(WORDS, [shift] * 2 * LANES) for shift in (index * bits, 16 - bits))
    return builder.ashr(builder.shl(words, to_top), to_bottom)


def _pair_products(builder: Any, x: Any, w: Any) -> Any:
    """Multiply, and add neighbours. LLVM makes this one pmaddwd on x86, which does the work of two FMAs."""
    products = builder.mul(builder.sext(x, WIDE_WORDS), builder.sext(w, WIDE_WORDS))
    even, odd = (builder.shuffle_vector(products, products, ints(*range(at, 2 * LANES, 2))) for at in (0, 1))
    return builder.add(even, odd)


@intrinsic
def dot_rows(
    _: Any, sums: Any, x: Any, index: Any, stride: Any, w: Any, at: Any, fields: Any, scale: Any, fetch: Any, span: Any
) -> Any:
    """sums[row] + scale * (a group of the row's inputs times that of the weights).

    `fields` counts by its length alone. Meanwhile it prefetches `span` words of w, from `fetch` on.
    """
    vectors = GROUP // 2 // fields.count

    def emit(builder: Any, old: Any, x: Any, index: Any, stride: Any, w: Any, at: Any, _: Any, *rest: Any) -> Any:
        scale, fetch, span = rest
        totals = [cgutils.alloca_once_value(builder, ir.Constant(INTS, None)) for _ in range(sums.count)]
        rows, step = row_pointers(builder, x, index, stride, sums.count, I32), builder.udiv(span, I64(vectors + 1))
        # A loop: unrolled, LLVM would work out every product first, and run out of registers.
        with cgutils.for_range(builder, I64(vectors)) as loop:
            emit_prefetch(builder, w, builder.add(builder.add(fetch, step), builder.mul(loop.index, step)))
            words = builder.load(builder.gep(pointer(builder, w, at, WORDS), [loop.index]), align=2)
            for field in range(fields.count):
                weights = _field(builder, words, field, fields.count)
                pair = builder.add(builder.mul(loop.index, I64(fields.count)), I64(field))
                for total, pairs in zip(totals, rows, strict=True):
                    inputs = emit_splat(builder, builder.load(builder.gep(pairs, [pair]), align=2))
                    products = _pair_products(builder, builder.bitcast(inputs, WORDS), weights)
                    builder.store(builder.add(builder.load(total), products), total)
        floats = (builder.sitofp(builder.load(total), FLOATS) for total in totals)
        both = zip(floats, cgutils.unpack_tuple(builder, old), strict=True)
        return cgutils.pack_array(builder, [emit_fma(builder, total, scale, z) for total, z in both])

    index = types.intp
    return emits(sums(sums, x, index, index, w, index, fields, scale, index, index), emit)
