"""Cutting a GEMM into tasks. A task multiplies one block of input rows by a few panels.

Every GEMM is a grouped one, in which the first counts[0] rows go through the first matrix, and so on. A dense layer is
a group of one. An expert's count is not known when a step is planned. So the plan has tasks for as many blocks as there
could be, and a task that finds no block for itself does nothing.
"""

import math
from typing import NamedTuple

from vsgl.kernels.cpu.jit import Pointer, inlined

BLOCK_BYTES = 256 * 1024  # A block of input rows this large stays in the L2 cache while the panels stream past it.
TASK_PANELS = 8  # A task has at most this many panels.
TASKS_PER_THREAD = 4  # Tasks are made smaller until each thread has this many, so that stealing can even them out.


class GemmTasks(NamedTuple):
    tasks: int
    block_rows: int
    task_panels: int


def cut_gemm(
    rows: int, row_bytes: int, matrices: int, panels: int, tile_rows: int, tile_panels: int, threads: int
) -> GemmTasks:
    """Choose the size of the tasks, in whole register tiles. Each of the matrices has `panels` panels."""
    if not matrices or not rows:
        return GemmTasks(0, tile_rows, tile_panels)
    max_rows = max(4 * tile_rows, BLOCK_BYTES // max(1, row_bytes))
    blocks = math.ceil(rows / max_rows)
    task_panels = TASK_PANELS
    while True:
        block_rows = math.ceil(rows / blocks / tile_rows) * tile_rows
        # The most blocks come about when each matrix has one row, and one matrix also has all the others.
        used = min(matrices, rows)
        count = (used + (rows - used) // block_rows) * math.ceil(panels / task_panels)
        if count >= TASKS_PER_THREAD * threads:
            break
        if task_panels > tile_panels:
            task_panels //= 2
        elif block_rows > 4 * tile_rows:
            blocks *= 2
        else:
            break
    return GemmTasks(count, block_rows, task_panels)


@inlined
def locate_task(
    task: int, counts: Pointer, matrices: int, block_rows: int, panels: int, task_panels: int
) -> tuple[int, int, int, int, int]:
    """A task's (matrix, first row, rows, first panel, end of its panels). With no rows it has no panels either."""
    block, task_in_block = divmod(task, (panels + task_panels - 1) // task_panels)
    first_panel = task_in_block * task_panels
    first_row = 0
    for matrix in range(matrices):
        rows_left = counts[matrix]
        while rows_left:
            rows = min(rows_left, block_rows)
            if not block:
                return matrix, first_row, rows, first_panel, min(panels, first_panel + task_panels)
            block -= 1
            first_row += rows
            rows_left -= rows
    return 0, 0, 0, 0, 0
