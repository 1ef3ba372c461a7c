"""Sharing numbered tasks between threads.

Each thread has a run of its own, so that it reads memory in order. When that is done it takes from
the others' runs, so that a thread that woke late, or shares its core, holds nobody up.
"""

import numpy as np

from vsgl.qwen3.kernels.cpu.jit import Array, allocating, inlined
from vsgl.qwen3.kernels.cpu.simd import increment

RUN_STRIDE = 16  # A run is (next, end), on a cache line of its own.


@allocating
def deal(tasks: int, threads: int) -> Array:
    runs = np.empty((threads, RUN_STRIDE), np.int64)
    for thread in range(threads):
        runs[thread, 0] = tasks * thread // threads
        runs[thread, 1] = tasks * (thread + 1) // threads
    return runs


@inlined
def take(runs: Array, thread: int) -> int:
    """A task that no other thread gets, or a negative number when none is left."""
    for turn in range(len(runs)):
        run = (thread + turn) % len(runs)
        if runs[run, 0] < runs[run, 1]:
            task: int = increment(runs, run * RUN_STRIDE)
            if task < runs[run, 1]:
                return task
    return -1
