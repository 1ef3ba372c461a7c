"""Unpacking the bit fields of quantised blocks as a checkpoint loads. It runs on the host, whatever the backend.

These loops are compiled, since numpy would make several passes over every weight of the model.
"""

import numpy as np
from numpy.typing import NDArray

from vsgl.kernels.cpu.jit import kernel
from vsgl.kernels.cpu.vector.simd import start_of


@kernel
def spread_bits(words: NDArray[np.uint64], bits: int, run_words: int, place: int, codes: NDArray[np.uint64]) -> None:
    """Give each field of `bits` bits a byte of `codes`, eight bytes at a time, and put it at that byte's bit `place`.

    The bytes come in runs. The lowest fields of all of a run's bytes are first, then their next fields, and so on.
    """
    mask = np.uint64(0x0101010101010101 * ((1 << bits) - 1))
    target = start_of(codes)
    for block in range(len(words)):
        for run in range(0, words.shape[1], run_words):
            source = start_of(words[block]) + run
            for shift in range(0, 8, bits):
                for word in range(0, run_words, 2):
                    target[word] |= (source[word] >> np.uint64(shift) & mask) << np.uint64(place)
                    target[word + 1] |= (source[word + 1] >> np.uint64(shift) & mask) << np.uint64(place)
                target = target + run_words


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
