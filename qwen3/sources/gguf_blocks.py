"""Reading GGUF's quantised types.

A row of a tensor is a sequence of blocks, each with 32 or 256 weights. A type is the fields of its block, and where
its codes lie in those. That brings it to the common form of `Quants`, with no loss, and with no pass over the codes
before the one in which a backend packs them. `gguf_codebooks.py` has that pass for the IQ2 and IQ3 types, which need
one. A type that is not listed here goes through the `gguf` package to floats, and is rounded to int8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vsgl.kernels.batch import Indices
from vsgl.kernels.bit_fields import WORD_CODES, Places, low_bits, split_bytes, unpack_six_bit_pairs
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import Format, Layout, QuantizedWeight, Quants
from vsgl.qwen3.sources import gguf_codebooks as codebooks

Bytes = NDArray[np.uint8]
Blocks = NDArray[Any]  # [rows, blocks], of a structured type.

# The 16 levels of IQ4_NL and IQ4_XS lie closer together near zero, where most weights are.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# MXFP4's codes are floats of four bits. These are twice their values, so its scales are halved.
MXFP4 = Format(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


def _as_stored(blocks: Blocks) -> Bytes:
    return blocks.view(np.uint8)


def _made_unsigned(blocks: Blocks) -> Bytes:
    return blocks.view(np.uint8) ^ np.uint8(128)


def _with_high_bits_spread(blocks: Blocks) -> Bytes:
    """Q5_0 and Q5_1 alone keep the bits of neighbouring codes in one byte, so those are given a byte each."""
    return np.concatenate([blocks["low"], np.unpackbits(blocks["high"], axis=2, bitorder="little")], axis=2)


def _k_subscales(blocks: Blocks) -> NDArray[np.int8]:
    result = np.empty((blocks.size, 8, 2), np.int8)
    unpack_six_bit_pairs(blocks["subscales"].reshape(blocks.size, -1), result)
    return result


def _iq4_xs_subscales(blocks: Blocks) -> NDArray[np.int8]:
    unsigned = split_bytes(blocks["low_subscales"], 4) | split_bytes(blocks["high_subscales"], 2) * np.uint8(16)
    return unsigned.view(np.int8) - np.int8(32)


def _q3_k_subscales(blocks: Blocks) -> NDArray[np.int8]:
    low = np.concatenate([blocks["low_subscales"] >> shift & 15 for shift in (0, 4)], axis=2)
    high = np.concatenate([blocks["high_subscales"] >> shift & 3 for shift in (0, 2, 4, 6)], axis=2)
    return np.asarray((low | high << 4).view(np.int8) - np.int8(32))


def halved(exponents: Bytes) -> Bytes:
    """The two smallest scales, which are under 1e-38, become zero. The largest exponent means that it is not finite."""
    return np.where(exponents == 255, exponents, exponents.clip(min=1) - np.uint8(1))


class Bits(NamedTuple):
    """Where a block has the same few bits of each code.

    The bytes come in runs. The lowest fields of all of a run's bytes are first, then their next fields, and so on.
    """

    start: int  # The first byte.
    width: int  # The bits of a field.
    run: int  # The bytes of a run.

    def places(self, codes: Indices) -> Indices:
        run, in_run = np.divmod(codes, self.run * 8 // self.width)
        field, byte = np.divmod(in_run, self.run)
        return np.asarray(8 * (self.start + run * self.run + byte) + field * self.width)


@dataclass(frozen=True, eq=False)
class BlockType:
    format: Format
    fields: list[tuple[str, str, int]]  # Each is (name, numpy's type, count), in the order of the file.
    low: Bits  # The `low_bits` of the codes.
    high: Bits | None = None  # Their other bits. Without this, any that they have lie just above the low ones.
    subscales: Callable[[Blocks], NDArray[np.int8]] = lambda blocks: np.empty(0, np.int8)
    code_bytes: Callable[[Blocks], Bytes] = _as_stored  # The bytes that `low` and `high` describe.
    scales: Callable[[Blocks], NDArray[Any]] = lambda blocks: blocks["scales"]
    scale_type: type = np.float16

    @property
    def weights(self) -> int:
        return 256 if self.format.has_subscales else 32

    @cached_property
    def structure(self) -> np.dtype[Any]:
        return np.dtype([(name, kind, (count,)) for name, kind, count in self.fields])


@cache
def _row_places(block_type: BlockType, inputs: int, row_bytes: int) -> Places:
    block, codes = np.divmod(np.arange(0, inputs, WORD_CODES), block_type.weights)
    low = block_type.low.places(codes)
    high = block_type.high.places(codes) if block_type.high else low + low_bits(block_type.format.bits)
    block_bits = 8 * row_bytes * block_type.weights // inputs
    return np.asarray(np.stack([low, high], axis=1) + block[:, None] * block_bits)


def _codebook(
    form: Format,
    fields: list[tuple[str, str, int]],
    decode: Callable[[Blocks], Bytes],
    subscales: Callable[[Blocks], NDArray[np.int8]],
    unit: float,
) -> BlockType:
    """A block's scale is multiplied by `unit`. An fp16 that small could lose bits, so the result is fp32."""
    return BlockType(
        form,
        [SCALE, *fields],
        low=Bits(0, 8, 256),
        subscales=subscales,
        code_bytes=decode,
        scales=lambda blocks: blocks["scales"].astype(np.float32) * np.float32(unit),
        scale_type=np.float32,
    )


SCALE = ("scales", "<f2", 1)
SCALE_AND_OFFSET = ("scales", "<f2", 2)
NIBBLES = ("low", "u1", 16)
FIVE_BITS = [("high", "u1", 4), NIBBLES]
K_HEAD = [SCALE_AND_OFFSET, ("subscales", "u1", 12)]
BLOCK_TYPES = {
    "Q4_0": BlockType(Format(4), [SCALE, NIBBLES], Bits(2, 4, 16)),
    "Q4_1": BlockType(Format(4, has_offsets=True), [SCALE_AND_OFFSET, NIBBLES], Bits(4, 4, 16)),
    "Q5_0": BlockType(
        Format(5), [SCALE, *FIVE_BITS], Bits(0, 4, 16), Bits(16, 8, 32), code_bytes=_with_high_bits_spread
    ),
    "Q5_1": BlockType(
        Format(5, has_offsets=True),
        [SCALE_AND_OFFSET, *FIVE_BITS],
        low=Bits(0, 4, 16),
        high=Bits(16, 8, 32),
        code_bytes=_with_high_bits_spread,
    ),
    "Q8_0": BlockType(Format(8), [SCALE, ("signed", "u1", 32)], Bits(2, 8, 32), code_bytes=_made_unsigned),
    "Q4_K": BlockType(
        Format(4, has_offsets=True, has_subscales=True),
        [*K_HEAD, ("low", "u1", 128)],
        low=Bits(16, 4, 32),
        subscales=_k_subscales,
    ),
    "Q5_K": BlockType(
        Format(5, has_offsets=True, has_subscales=True),
        [*K_HEAD, ("high", "u1", 32), ("low", "u1", 128)],
        low=Bits(48, 4, 32),
        high=Bits(16, 1, 32),
        subscales=_k_subscales,
    ),
    "Q6_K": BlockType(
        Format(6, has_subscales=True),
        [("low", "u1", 128), ("high", "u1", 64), ("subscales", "i1", 16), SCALE],
        low=Bits(0, 4, 64),
        high=Bits(128, 2, 32),
        subscales=lambda blocks: blocks["subscales"],
    ),
    "IQ4_NL": BlockType(Format(4, table=IQ4_LEVELS), [SCALE, NIBBLES], Bits(2, 4, 16)),
    "IQ4_XS": BlockType(
        Format(4, has_subscales=True, table=IQ4_LEVELS),
        [SCALE, ("high_subscales", "u1", 2), ("low_subscales", "u1", 4), ("low", "u1", 128)],
        low=Bits(8, 4, 16),
        subscales=_iq4_xs_subscales,
    ),
    "MXFP4": BlockType(
        MXFP4,
        [("scales", "u1", 1), NIBBLES],
        low=Bits(1, 4, 16),
        scales=lambda blocks: halved(blocks["scales"]),
        scale_type=np.uint8,
    ),
    "Q2_K": BlockType(
        Format(2, has_offsets=True, has_subscales=True),
        [("subscales", "i1", 16), ("low", "u1", 64), SCALE_AND_OFFSET],
        low=Bits(16, 2, 32),
        subscales=lambda blocks: blocks["subscales"],
        scales=lambda blocks: blocks["scales"] * np.array([1, -1], np.float16),  # A minimum is subtracted.
    ),
    "Q3_K": BlockType(
        Format(3, has_subscales=True),
        [("high", "u1", 32), ("low", "u1", 64), ("low_subscales", "u1", 8), ("high_subscales", "u1", 4), SCALE],
        low=Bits(32, 2, 32),
        high=Bits(0, 1, 32),
        subscales=_q3_k_subscales,
    ),
    "IQ2_XXS": _codebook(
        codebooks.IQ2, [("words", "<u4", 16)], codebooks.iq2_xxs, codebooks.iq2_xxs_subscales, unit=1 / 8
    ),
    "IQ2_XS": _codebook(
        codebooks.IQ2,
        [("entries", "<u2", 32), ("subscales", "u1", 8)],
        codebooks.iq2_xs,
        codebooks.nibble_subscales,
        unit=1 / 8,
    ),
    "IQ2_S": _codebook(
        codebooks.IQ2,
        [("entries", "u1", 32), ("signs", "u1", 32), ("high", "u1", 8), ("subscales", "u1", 8)],
        codebooks.iq2_s,
        codebooks.nibble_subscales,
        unit=1 / 8,
    ),
    "IQ3_XXS": _codebook(
        codebooks.IQ3_XXS,
        [("entries", "u1", 64), ("words", "<u4", 8)],
        codebooks.iq3_xxs,
        codebooks.iq3_xxs_subscales,
        unit=1 / 4,
    ),
    "IQ3_S": _codebook(
        codebooks.IQ3_S,
        [("entries", "u1", 64), ("high", "u1", 8), ("signs", "u1", 32), ("subscales", "u1", 4)],
        codebooks.iq3_s,
        codebooks.nibble_subscales,
        unit=1,
    ),
}


def read_blocks(type_name: str, data: Bytes, rows: Indices, inputs: int) -> QuantizedWeight:
    """`data` is [outputs, the bytes of `inputs` weights], and the result has its `rows`."""
    shape = (len(rows), inputs)
    if type_name not in BLOCK_TYPES:
        import gguf  # It is slow to import, and few models need it.

        kind = gguf.GGMLQuantizationType[type_name]
        return quantize(shape, lambda some: torch.from_numpy(gguf.dequantize(data[rows[some]], kind)), bits=8)

    block_type = BLOCK_TYPES[type_name]
    form = block_type.format
    layout = Layout(form, inputs, block_type.weights // form.group_size, block_type.scale_type)

    def read(some: slice) -> Quants:
        blocks = data[rows[some]].view(block_type.structure)
        count = len(blocks)
        subscales = block_type.subscales(blocks).reshape(count, layout.groups, form.subscale_bytes)
        codes = block_type.code_bytes(blocks).reshape(count, -1)
        return Quants(codes, block_type.scales(blocks), subscales, _row_places(block_type, inputs, codes.shape[1]))

    return QuantizedWeight(shape, layout, read)
