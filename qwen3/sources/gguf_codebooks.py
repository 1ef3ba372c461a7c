"""Decoding GGUF's IQ2 and IQ3 types, in which several weights are one entry of a codebook, and each has a sign.

An entry is made of only three magnitudes, or eight. So a weight becomes a code of three or four bits, whose top bit is
its sign, and nothing is lost. The `gguf` package has the codebooks.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vsgl.kernels.bit_fields import split_bytes
from vsgl.kernels.quantized_weight import Format

Bytes = NDArray[np.uint8]
Blocks = NDArray[Any]  # [rows, blocks], of a structured type.


def _with_signs(bits: int, *magnitudes: int) -> Format:
    return Format(bits, has_subscales=True, table=(*magnitudes, *(-one for one in magnitudes)))


IQ2 = _with_signs(3, 8, 25, 43, 43)  # The fourth is not used.
IQ3_XXS = _with_signs(4, 4, 12, 20, 28, 36, 44, 52, 62)
IQ3_S = _with_signs(4, 1, 3, 5, 7, 9, 11, 13, 15)

# For each byte of signs, a word that has each of its bits in a byte.
SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view("<u8")
# Some types store only seven signs of eight. The last makes the number of negative ones even.
SEVEN_SIGNS = SIGNS[[signs | signs.bit_count() % 2 << 7 for signs in range(128)]]


def iq2_xxs(blocks: Blocks) -> Bytes:
    """Each 32 weights have a word of four entries, and then one of their signs and their subscale."""
    entries = np.ascontiguousarray(blocks["words"][:, :, ::2]).view(np.uint8)
    return _codes("IQ2_XXS", IQ2, entries, _signs_in(blocks["words"][:, :, 1::2]))


def iq2_xs(blocks: Blocks) -> Bytes:
    return _codes("IQ2_XS", IQ2, blocks["entries"] & 511, SEVEN_SIGNS.take(blocks["entries"] >> 9))


def iq2_s(blocks: Blocks) -> Bytes:
    return _codes("IQ2_S", IQ2, _with_high_bits(blocks, 2), SIGNS.take(blocks["signs"]))


def iq3_xxs(blocks: Blocks) -> Bytes:
    return _codes("IQ3_XXS", IQ3_XXS, blocks["entries"], _signs_in(blocks["words"]))


def iq3_s(blocks: Blocks) -> Bytes:
    return _codes("IQ3_S", IQ3_S, _with_high_bits(blocks, 1), SIGNS.take(blocks["signs"]))


def nibble_subscales(blocks: Blocks) -> NDArray[np.int8]:
    return _odd(split_bytes(blocks["subscales"], 4))


def iq2_xxs_subscales(blocks: Blocks) -> NDArray[np.int8]:
    return _odd(blocks["words"][:, :, 1::2] >> 28).repeat(2, axis=2)  # Each serves two groups.


def iq3_xxs_subscales(blocks: Blocks) -> NDArray[np.int8]:
    return _odd(blocks["words"] >> 28)


def _odd(stored: NDArray[Any]) -> NDArray[np.int8]:
    return np.asarray(2 * stored + 1, np.int8)


def _signs_in(words: NDArray[np.uint32]) -> NDArray[Any]:
    return SEVEN_SIGNS.take(np.stack([words >> shift & 127 for shift in (0, 7, 14, 21)], axis=-1))


def _with_high_bits(blocks: Blocks, bits: int) -> NDArray[Any]:
    high = split_bytes(blocks["high"], bits).astype(np.uint16) << 8
    return np.asarray(blocks["entries"].reshape(high.shape) | high)


def _codes(name: str, form: Format, entries: NDArray[Any], signs: NDArray[Any]) -> Bytes:
    rows = len(entries)
    magnitudes = _codebook(name).take(entries).reshape(rows, -1).view("<u8")
    return np.asarray((magnitudes | signs.reshape(rows, -1) << np.uint64(form.bits - 1)).view(np.uint8))


@cache
def _codebook(name: str) -> NDArray[Any]:
    """Each entry as one word, with the number of each weight's magnitude in a byte."""
    from gguf import quants  # It is slow to import.

    kind = getattr(quants, name)
    kind.init_grid()
    numbers = np.searchsorted(kind.grid_map, kind.grid).astype(np.uint8)
    return np.asarray(numbers.view(f"<u{kind.grid_shape[1]}").ravel())
