"""Reading the bit fields of quantised blocks as a checkpoint loads. It runs on the host, whatever the backend.

The formats scatter a row's codes in many ways, but nearly all keep the same bits of four neighbouring codes in four
neighbouring bytes. So a table of `Places` describes any of them, and one loop takes codes straight from a file's bytes,
four at a time. These loops are compiled, since numpy would make several passes over every weight of the model.
"""

import numpy as np
from numpy.typing import NDArray

from vsgl.kernels.cpu.jit import Pointer, inlined, kernel
from vsgl.kernels.cpu.vector.simd import start_of

WORD_CODES = 4
LOW_BITS = 0x01010101
LOW_NIBBLES = 0x0F0F0F0F

# [codes / 4, 2]. For the first of each four codes, the bit of a row at which its `low_bits` start, and the bit at
# which its other bits start. Those of the next three codes each lie one byte further on.
Places = NDArray[np.int64]


def split_bytes(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Give each field of `bits` bits a byte, with each byte's lowest field first: [rows, ...] -> [rows, fields]."""
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(len(packed), -1)


def byte_places(codes: int) -> Places:
    """The places in a row that has a byte for each code, of four bits or more."""
    starts = 8 * np.arange(0, codes, WORD_CODES, dtype=np.int64)
    return np.stack([starts, starts + 4], axis=1)


@inlined
def word_at(row: Pointer, place: int) -> int:
    """Four bytes, shifted so that each has the field at this place in its low bits. LLVM makes them one load."""
    at = row + (place >> 3)
    return int(np.int64(at[0]) | np.int64(at[1]) << 8 | np.int64(at[2]) << 16 | np.int64(at[3]) << 24) >> (place & 7)


@kernel
def low_bits(bits: int) -> int:
    """A file may keep so many of a code's bits apart from the rest."""
    return 2 if bits < 4 else 4


@inlined
def byte_mask(bits: int) -> int:
    """So many low bits in each byte of a word."""
    return LOW_BITS * ((1 << bits) - 1)


@inlined
def codes_at(row: Pointer, places: Pointer, bits: int) -> int:
    """Four codes, each in a byte of the result. `places` points to their entry."""
    low = low_bits(bits)
    return word_at(row, places[0]) & byte_mask(low) | (word_at(row, places[1]) & byte_mask(bits - low)) << low


@kernel
def gather_codes(packed: NDArray[np.uint8], places: Places, bits: int, words: NDArray[np.uint32]) -> None:
    """Give each code a byte of `words`."""
    for row in range(len(packed)):
        source = start_of(packed) + row * packed.shape[1]
        for word in range(len(places)):
            words[row, word] = codes_at(source, start_of(places) + 2 * word, bits)


@kernel
def unpack_six_bit_pairs(packed: NDArray[np.uint8], result: NDArray[np.int8]) -> None:
    """Twelve bytes hold eight scales and eight minimums of 6 bits. A minimum is subtracted, so it is negated here.

    The low bits of the first four bytes are scales 0 to 3, and those of the next four are minimums 0 to 3. The top two
    bits of these bytes complete numbers 4 to 7, whose low bits are the nibbles of the last four bytes.
    """
    for block in range(len(packed)):
        for group in range(4):
            scale = packed[block, group]
            minimum = packed[block, group + 4]
            nibbles = packed[block, group + 8]
            result[block, group, 0] = scale & 63
            result[block, group, 1] = -(minimum & 63)
            result[block, group + 4, 0] = scale >> 6 << 4 | nibbles & 15
            result[block, group + 4, 1] = -(minimum >> 6 << 4 | nibbles >> 4)
