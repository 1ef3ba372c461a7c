"""Finding the zeros that an unfinished download leaves in a file that already has its full length.

No checksum is stored, and whole models have zeros too: the rows that pad a vocabulary, or a projection that was
switched off. But those fill whole rows, and never a norm's weight. A download stops and resumes at any byte. So a run
of zeros is a gap if it covers a norm, or if it cuts through a row of ordinary weights at each end.

Only a few bytes are read at each of some thousands of places, so a short gap in a large file may go unseen.
"""

import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vsgl.checkpoint.formats.format import TensorLocation

PROBES = 2**14  # For all of a model's files together.
SAMPLE_BYTES = 64
SHORTEST_GAP = 4096
READ_BYTES = 2**16
STRAY_ZEROS = 8  # So many bytes at the edge of an ordinary row may be zero by chance.


def find_gap(tensors: dict[str, TensorLocation], is_never_zero: Callable[[str], bool]) -> tuple[str, range] | None:
    """The name of a tensor in which a gap lies, and the gap's place in that tensor's file."""
    stride = max(SHORTEST_GAP, sum(one.stop - one.start for one in tensors.values()) // PROBES)
    by_file: dict[Path, dict[str, TensorLocation]] = {}
    for name, one in tensors.items():
        by_file.setdefault(one.path, {})[name] = one
    for path, own in by_file.items():
        with path.open("rb") as opened:
            file = _WeightsFile(opened.fileno(), own.values())
            norms = [one for name, one in own.items() if is_never_zero(name)]
            for run in file.zero_runs(stride, [norm.start for norm in norms]):
                if any(run.start <= norm.start and norm.stop <= run.stop for norm in norms) or file.cuts_rows(run):
                    return next(name for name, one in own.items() if run.start < one.stop and one.start < run.stop), run
    return None


class _WeightsFile:
    def __init__(self, descriptor: int, tensors: Iterable[TensorLocation]) -> None:
        self.descriptor = descriptor
        self.tensors = sorted(tensors, key=lambda one: (one.start, one.stop))
        self.start = self.tensors[0].start
        self.stop = self.tensors[-1].stop

    def zero_runs(self, stride: int, places: list[int]) -> Iterator[range]:
        """The runs that lie at one of these places, or at a multiple of the stride, or at the file's end."""
        stop = 0
        for place in sorted([*places, *range(self.start, self.stop, stride), self.stop - SAMPLE_BYTES]):
            if max(stop, self.start) <= place < self.stop and not any(self.read(place, place + SAMPLE_BYTES)):
                start = stop = place
                while zeros := len(data := self.read(start - READ_BYTES, start)) - len(data.rstrip(b"\0")):
                    start -= zeros
                while zeros := len(data := self.read(stop, stop + READ_BYTES)) - len(data.lstrip(b"\0")):
                    stop += zeros
                yield range(start, stop)

    def cuts_rows(self, run: range) -> bool:
        if len(run) < SHORTEST_GAP:
            return False
        first, last = self.row_at(run.start), self.row_at(run.stop - 1)
        cuts_first = first.stop - run.start >= STRAY_ZEROS and first.start < run.start
        cuts_last = run.stop - last.start >= STRAY_ZEROS and run.stop < last.stop
        return (
            first.stop < last.start  # Columns of zeros give a run in each row, but never one that holds a whole row.
            and cuts_first
            and self.is_dense(run.start - SAMPLE_BYTES)
            and (run.stop == self.stop or (cuts_last and self.is_dense(run.stop)))
        )

    def row_at(self, place: int) -> range:
        """This is empty in the padding between two tensors. A vector is one row."""
        one = self.tensors[bisect_right(self.tensors, place, key=lambda one: one.start) - 1]
        if place >= one.stop:
            return range(place, place)
        size = (one.stop - one.start) // math.prod(one.shape[:-1])
        start = place - (place - one.start) % size
        return range(start, start + size)

    def is_dense(self, start: int) -> bool:
        """Floats that were widened from 16 bits have zeros in half of their bytes."""
        return self.read(start, start + SAMPLE_BYTES).count(0) < 0.75 * SAMPLE_BYTES

    def read(self, start: int, stop: int) -> bytes:
        """Whatever of these bytes lies among the tensors."""
        start = max(start, self.start)
        return os.pread(self.descriptor, min(stop, self.stop) - start, start)
