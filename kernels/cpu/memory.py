"""Memory for the kernels: aligned to cache lines, and for weights on huge pages.

A decode step reads every weight once. On pages of 4 KB that takes an address translation for every 64 cache lines,
which can cost a fifth of the bandwidth. numpy asks the system for huge pages, but only for arrays of 4 MB or more, and
many matrices are smaller. So the matrices are laid end to end in large slabs.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from vsgl.kernels.cpu.jit import Array
from vsgl.kernels.cpu.vector.target import CACHE_LINE

SLAB_BYTES = 64 * 2**20  # The part of a slab that is never written takes no memory.


def aligned(size: int, allocate: Callable[..., Array]) -> Array:
    """So many bytes from `np.empty` or `np.zeros`, aligned to a cache line."""
    memory = allocate(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


class WeightMemory:
    """Hands out arrays of zeros. A slab is freed with the last of its arrays."""

    def __init__(self) -> None:
        self.unused: Array = np.zeros(0, np.uint8)  # The rest of the latest slab.

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self.unused):
            self.unused = aligned(max(size, SLAB_BYTES), np.zeros)
        array = self.unused[:size].view(dtype).reshape(shape)
        self.unused = self.unused[size + -size % CACHE_LINE :]
        return array
