"""The intrinsic that widens quantised weights to bf16, for AMX.

A decode step widens every weight, so each instruction counts, and there are two tricks in place of conversions. A code
becomes a float by being moved into the mantissa of a constant. And an fp32 becomes a bf16 by losing its low half.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from vsgl.kernels.cpu.vector.emit import F32_VECTOR, I64, LANES, emit_fma, emit_prefetch, filled, lowering, pointer
from vsgl.kernels.cpu.vector.emit_int import emit_move_bytes
from vsgl.kernels.cpu.vector.simd_int import STEP_INPUTS, block_lines, middle_code, unpack_step
from vsgl.kernels.cpu.vector.simd_scales import SCALES_AHEAD, load_scales, load_subscales
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.cpu.vector.target import CACHE_LINE
from vsgl.kernels.quantized_weight import Format

BIAS = 2.0**15  # In this float, the second byte counts in ones.
# Losing the low half rounds towards zero. So weights are first made larger by what they lose on average, which is
# between 0.35 and 0.7 of their last place. Their error is then nearly as small as that of rounding to the nearest.
GAIN = 1 + 0.0027


def _scale_and_offset(builder: Any, form: Format, floats: Any, signed_bytes: Any, dtype: Any, panel: int) -> Any:
    """What makes a weight of `BIAS` plus an unpacked byte. Rounding the offset costs at most 1/256 of a level."""
    terms = [builder.fmul(x, filled(F32_VECTOR, GAIN)) for x in load_scales(builder, form, floats, dtype, panel)]
    if form.has_subscales:
        subscales = load_subscales(builder, form, signed_bytes, panel)
        terms = [builder.fmul(x, builder.sitofp(sub, F32_VECTOR)) for x, sub in zip(terms, subscales, strict=True)]
    if form.has_offsets:
        return terms[0], emit_fma(builder, terms[0], filled(F32_VECTOR, -BIAS), terms[1])
    return terms[0], builder.fmul(terms[0], filled(F32_VECTOR, -BIAS - middle_code(form)))


@intrinsic(prefer_literal=True)
def widen_block(
    _: Any, constant: Any, panel: Any, block: Any, ahead: Any, scales: Any, subscales: Any, lines: Any
) -> Any:
    """Store one panel of a block as lines of [16 columns, 2 inputs]. Prefetch that of the block at `ahead`."""
    form: Format = constant.value
    number = min(panel.literal_value, TILE_PANELS - 1)

    def emit(builder: Any, _form: Any, _panel: Any, block: Any, ahead: Any, floats: Any, signed: Any, out: Any) -> None:
        if form.has_subscales:
            emit_prefetch(builder, signed, I64(SCALES_AHEAD))
        bias = filled(F32_VECTOR, BIAS)
        scale, offset = _scale_and_offset(builder, form, floats, signed, scales.dtype, number)
        for step in range(form.group_size // STEP_INPUTS):
            if step < block_lines(form):
                emit_prefetch(builder, ahead, I64((number * block_lines(form) + step) * CACHE_LINE))
            codes = unpack_step(builder, form, block, number, step)
            biased = [emit_move_bytes(builder, codes, bias, {1: byte}) for byte in range(STEP_INPUTS)]
            weights = [emit_fma(builder, x, scale, offset) for x in biased]
            for pair, (even, odd) in enumerate(zip(weights[::2], weights[1::2], strict=True), 2 * step):
                line = pointer(builder, out, I64(pair * LANES), F32_VECTOR)
                builder.store(emit_move_bytes(builder, even, odd, {0: 2, 1: 3}), line, align=4)

    return lowering(types.void(constant, panel, block, ahead, scales, subscales, lines), emit)
