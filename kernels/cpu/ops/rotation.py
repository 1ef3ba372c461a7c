"""The randomised Hadamard rotation of a head, which comes before it is rounded to integers.

Some models' keys have a few channels that are 100 times as large as the rest. One scale for such a head would leave
the rest few bits. The rotation adds and subtracts all the channels into each one, so that all are about equally large.
Fixed random signs come first, so that no regular pattern gathers in one channel instead.

A head whose width is no power of two is rotated in equal parts that are. The rotation is not normalised.
"""

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, routine
from vsgl.kernels.cpu.vector.simd import LANES, hadamard, load, load_first, splat, store

SIGN_BITS = 0x243F6A8885A308D313198A2E03707344  # The first digits of pi's fraction serve as random bits.
SIGNS = np.array([1 - 2 * (SIGN_BITS >> bit & 1) for bit in range(128)], np.float32)


@inlined
def rotation_gain(padded_dim: int) -> int:
    """The factor by which the rotation grows a dot product. It is the width of a part."""
    return padded_dim & -padded_dim


@routine
def rotate(x: Pointer, dim: int, y: Pointer) -> None:
    """y is padded to whole vectors."""
    for d in range(0, dim, LANES):
        store(y, d, load_first(x, d, dim - d) * load(SIGNS, d % len(SIGNS)))
    _transform(y, -(-dim // LANES) * LANES)


@routine
def rotate_back(x: Pointer, padded_dim: int) -> None:
    _transform(x, padded_dim)
    for d in range(0, padded_dim, LANES):
        store(x, d, load(x, d) * load(SIGNS, d % len(SIGNS)) * splat(1 / rotation_gain(padded_dim)))


@routine
def _transform(x: Pointer, dim: int) -> None:
    """The fast Walsh-Hadamard transform, in place: first within each vector, and then between them."""
    for d in range(0, dim, LANES):
        store(x, d, hadamard(load(x, d)))
    distance = LANES
    while distance < rotation_gain(dim):
        for d in range(0, dim, LANES):
            if not d & distance:
                low = load(x, d)
                high = load(x, d + distance)
                store(x, d, low + high)
                store(x, d + distance, low - high)
        distance *= 2
