"""Reading GGUF's quantised types.

A row of a tensor is a sequence of blocks, each with 32 or 256 weights. A type is the fields of its block, and a
function that brings those to the common form of `Quants`, with no loss. A type that is not listed here goes through the
`gguf` package to floats, and is rounded to int8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vsgl.kernels.batch import Indices
from vsgl.kernels.bit_fields import spread_bits, unpack_six_bit_pairs
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import Format, Layout, QuantizedWeight, Quants

Bytes = NDArray[np.uint8]
Blocks = NDArray[Any]  # [rows, blocks], of a structured type.

# The 16 levels of IQ4_NL and IQ4_XS lie closer together near zero, where most weights are.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def split_bytes(packed: Bytes, bits: int) -> Bytes:
    """Give each field of `bits` bits a byte, with each byte's lowest field first: [rows, ...] -> [rows, fields]."""
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(len(packed), -1)


def _codes(blocks: Blocks, *fields: tuple[str, int, int]) -> Bytes:
    """Put codes together from their low bits and any high bits. Each field is (its name, bits, the bytes of a run)."""
    words = [blocks[name].view(np.uint64).reshape(blocks.size, -1) for name, _, _ in fields]
    codes = np.zeros((blocks.size, 2 * words[0].shape[1]), np.uint64)
    for place, own_words, (_, bits, run) in zip((0, 4), words, fields, strict=False):
        spread_bits(own_words, bits, run // 8, place, codes)
    return codes.view(np.uint8).reshape(len(blocks), -1)


def _nibbles(blocks: Blocks) -> Bytes:
    return _codes(blocks, ("low", 4, 16))


def _five_bit_codes(blocks: Blocks) -> Bytes:
    high = np.unpackbits(blocks["high"].reshape(len(blocks), -1), axis=1, bitorder="little")
    return _nibbles(blocks) | high * np.uint8(16)


def _k_nibbles(blocks: Blocks) -> Bytes:
    return _codes(blocks, ("low", 4, 32))


def _q5_k_codes(blocks: Blocks) -> Bytes:
    return _codes(blocks, ("low", 4, 32), ("high", 1, 32))


def _q6_k_codes(blocks: Blocks) -> Bytes:
    return _codes(blocks, ("low", 4, 64), ("high", 2, 32))


def _k_subscales(blocks: Blocks) -> NDArray[np.int8]:
    result = np.empty((blocks.size, 8, 2), np.int8)
    unpack_six_bit_pairs(blocks["subscales"].reshape(blocks.size, -1), result)
    return result


def _iq4_xs_subscales(blocks: Blocks) -> NDArray[np.int8]:
    unsigned = split_bytes(blocks["low_subscales"], 4) | split_bytes(blocks["high_subscales"], 2) * np.uint8(16)
    return unsigned.view(np.int8) - np.int8(32)


@dataclass(frozen=True)
class BlockType:
    format: Format
    fields: list[tuple[str, str, int]]  # Each is (name, numpy's type, count), in the order of the file.
    codes: Callable[[Blocks], Bytes]
    subscales: Callable[[Blocks], NDArray[np.int8]] = lambda blocks: np.empty(0, np.int8)

    @property
    def weights(self) -> int:
        return 256 if self.format.has_subscales else 32


SCALE = ("scales", "<f2", 1)
SCALE_AND_OFFSET = ("scales", "<f2", 2)
K_HEAD = [SCALE_AND_OFFSET, ("subscales", "u1", 12)]
BLOCK_TYPES = {
    "Q4_0": BlockType(Format(4), [SCALE, ("low", "u1", 16)], _nibbles),
    "Q4_1": BlockType(Format(4, has_offsets=True), [SCALE_AND_OFFSET, ("low", "u1", 16)], _nibbles),
    "Q5_0": BlockType(Format(5), [SCALE, ("high", "u1", 4), ("low", "u1", 16)], _five_bit_codes),
    "Q5_1": BlockType(
        Format(5, has_offsets=True), [SCALE_AND_OFFSET, ("high", "u1", 4), ("low", "u1", 16)], _five_bit_codes
    ),
    "Q8_0": BlockType(Format(8), [SCALE, ("signed", "u1", 32)], lambda blocks: blocks["signed"] ^ np.uint8(128)),
    "Q4_K": BlockType(
        Format(4, has_offsets=True, has_subscales=True), [*K_HEAD, ("low", "u1", 128)], _k_nibbles, _k_subscales
    ),
    "Q5_K": BlockType(
        Format(5, has_offsets=True, has_subscales=True),
        [*K_HEAD, ("high", "u1", 32), ("low", "u1", 128)],
        _q5_k_codes,
        _k_subscales,
    ),
    "Q6_K": BlockType(
        Format(6, has_subscales=True),
        [("low", "u1", 128), ("high", "u1", 64), ("subscales", "i1", 16), SCALE],
        _q6_k_codes,
        lambda blocks: blocks["subscales"],
    ),
    "IQ4_NL": BlockType(Format(4, table=IQ4_LEVELS), [SCALE, ("low", "u1", 16)], _nibbles),
    "IQ4_XS": BlockType(
        Format(4, has_subscales=True, table=IQ4_LEVELS),
        [SCALE, ("high_subscales", "u1", 2), ("low_subscales", "u1", 4), ("low", "u1", 128)],
        _nibbles,
        _iq4_xs_subscales,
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
    layout = Layout(form, inputs, span=block_type.weights // form.group_size)
    structure = np.dtype([(name, kind, (count,)) for name, kind, count in block_type.fields])

    def read(some: slice) -> Quants:
        blocks = data[rows[some]].view(structure)
        count = len(blocks)
        subscales = block_type.subscales(blocks).reshape(count, layout.groups, form.terms * form.has_subscales)
        return Quants(block_type.codes(blocks).reshape(count, inputs), blocks["scales"], subscales)

    return QuantizedWeight(shape, layout, read)
