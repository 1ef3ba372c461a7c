"""Running a table of operations on all the threads, in one parallel region.

The table is a sequence of stages. A stage has numbered tasks, and task i calls each of the stage's operations with i.
No two tasks of a stage write the same output, so it does not matter which thread runs one. A stage starts when every
task of the one before it has ended.

A stage's tasks are partitioned into one queue of consecutive numbers for each thread, so that a thread reads memory in
order. A thread whose queue is empty steals from the others' queues. A stage waits for its tasks and not for the
threads, so a thread that has claimed none, because it woke late or has lost its CPU core, does not hold the stage up.
"""

import numpy as np
from numba import intp, prange

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Array, inlined, parallel_kernel, routine
from vsgl.kernels.cpu.plan.system import (
    MAX_ARGUMENTS,
    atomic_add,
    atomic_load,
    call_operation,
    pause,
    sleep_microseconds,
)

# The columns of the table, which has a row for each operation.
ADDRESS, TASKS, ARGUMENTS = 0, 1, 2
COLUMNS = ARGUMENTS + MAX_ARGUMENTS

LINE = 8  # A cache line holds this many counters. Those that different threads write are kept on different lines.
# A thread that waits for a stage to end spins this many times, which is about 0.1 ms, and then sleeps between looks.
SPINS = 4000
SHORTEST_SLEEP_US = 20
LONGEST_SLEEP_US = 1000


def run_table(table: Indices, stage_bounds: Indices, threads: int) -> None:
    """Stage s is the rows from stage_bounds[s] up to stage_bounds[s + 1]."""
    claimed = np.zeros((threads, len(stage_bounds) + LINE), np.int64)  # How many tasks have left each queue.
    ended = np.zeros((len(stage_bounds), LINE), np.int64)  # How many of each stage's tasks have ended.
    _run_in_parallel(table, stage_bounds, claimed, ended)


@parallel_kernel
def _run_in_parallel(table: Array, stage_bounds: Array, claimed: Array, ended: Array) -> None:
    for thread in prange(len(claimed)):
        # prange's index is unsigned, and numba may make a float of it in a sum with a signed integer.
        _run_stages(table, stage_bounds, claimed, ended, intp(thread))


@routine
def _run_stages(table: Array, stage_bounds: Array, claimed: Array, ended: Array, thread: int) -> None:
    """One thread's part of the work."""
    threads = len(claimed)
    for stage in range(len(stage_bounds) - 1):
        tasks = table[stage_bounds[stage], TASKS]
        own_count = 0
        for turn in range(threads):  # The thread's own queue comes first.
            owner = (thread + turn) % threads
            start = -(-tasks * owner // threads)  # These divisions round up, so that a lone task is thread 0's.
            end = -(-tasks * (owner + 1) // threads)
            queue = owner * claimed.shape[1] + stage
            # Looking first spares the queue's owner a write to its cache line by every thread that finds it empty.
            while start + atomic_load(claimed, queue) < end:
                task = start + atomic_add(claimed, queue, 1)
                if task >= end:  # Another thread has claimed the last task meanwhile.
                    break
                for row in range(stage_bounds[stage], stage_bounds[stage + 1]):
                    call_operation(table[row, ADDRESS], task, thread, table[row, ARGUMENTS:])
                own_count += 1
        if own_count:
            atomic_add(ended, stage * LINE, own_count)
        _wait_until(ended, stage * LINE, tasks)


@inlined
def _wait_until(counters: Array, index: int, count: int) -> None:
    looks = 0
    while atomic_load(counters, index) < count:
        looks += 1
        if looks < SPINS:
            pause()
        else:
            sleep_microseconds(min(SHORTEST_SLEEP_US + looks - SPINS, LONGEST_SLEEP_US))
