"""Cutting a GEMM into tasks. A task multiplies one block of input rows by a few panels.

Every GEMM is a grouped one, in which the first counts[0] rows go through the first matrix, and so on. A dense layer is
a group of one. An expert's count is not known when a step is planned. So the plan has tasks for as many blocks as there
could be, and a task that finds no block for itself does nothing.
"""

import math
from typing import NamedTuple

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Pointer, inlined
from vsgl.kernels.cpu.plan.recording import Value
from vsgl.kernels.cpu.vector.target import ISA

# A block of input rows this large stays in the L2 cache while the panels stream past it. A CPU with AMX has 2 MB of
# that, and multiplies so fast that with smaller blocks it would wait for the weights.
BLOCK_BYTES = (1088 if ISA.has_amx else 256) * 1024
TASK_PANELS = 8  # A task has at most this many panels.
TASKS_PER_THREAD = 4  # Tasks are made smaller until each thread has this many, so that stealing can even them out.


class GemmCut(NamedTuple):
    """What a task needs in order to find its rows and its panels."""

    counts: Pointer  # The rows of each matrix.
    matrices: int
    panels: int  # Each matrix has this many.
    block_rows: int
    task_panels: int


def cut_gemm(
    x: Value, counts: Value | Indices, panels: int, *, tile_rows: int, tile_panels: int
) -> tuple[int, GemmCut]:
    """Choose the size of the tasks, in whole register tiles, and count them. x is what the micro-kernel will read."""
    rows = len(x)
    row_bytes = x.shape[1] * x.dtype.itemsize
    matrices = len(counts)
    if not matrices or not rows:
        return 0, GemmCut(counts, matrices, panels, tile_rows, tile_panels)
    max_rows = max(4 * tile_rows, BLOCK_BYTES // max(1, row_bytes))
    blocks = math.ceil(rows / max_rows)
    task_panels = TASK_PANELS
    while True:
        block_rows = math.ceil(rows / blocks / tile_rows) * tile_rows
        # The most blocks come about when each matrix has one row, and one matrix also has all the others.
        used = min(matrices, rows)
        count = (used + (rows - used) // block_rows) * math.ceil(panels / task_panels)
        if count >= TASKS_PER_THREAD * x.recording.threads:
            break
        if task_panels > tile_panels:
            task_panels //= 2
        elif block_rows > 4 * tile_rows:
            blocks *= 2
        else:
            break
    return count, GemmCut(counts, matrices, panels, block_rows, task_panels)


@inlined
def locate_task(task: int, cut: GemmCut) -> tuple[int, int, int, int, int]:
    """A task's (matrix, first row, rows, first panel, end of its panels). With no rows it has no panels either."""
    block, task_in_block = divmod(task, (cut.panels + cut.task_panels - 1) // cut.task_panels)
    first_panel = task_in_block * cut.task_panels
    first_row = 0
    for matrix in range(cut.matrices):
        rows_left = cut.counts[matrix]
        while rows_left:
            rows = min(rows_left, cut.block_rows)
            if not block:
                return matrix, first_row, rows, first_panel, min(cut.panels, first_panel + cut.task_panels)
            block -= 1
            first_row += rows
            rows_left -= rows
    return 0, 0, 0, 0, 0
