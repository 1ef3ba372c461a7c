"""What the scheduler and the workers tell each other about the disk cache. It travels with a `Step` and its result.

The scheduler decides what is written and read, and each worker does that beside its steps, with files of its own.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Entry(NamedTuple):
    """A page or a snapshot, which is one file for each rank."""

    group: str  # The name of its `CacheSpec`.
    key: bytes  # A digest of the salt, and of all the tokens up to its end.
    number: int = -1  # The page or the slot that it is written from, or read into.
    used_at: float | None = None  # The file is given this time, by which files are evicted.


@dataclass(frozen=True)
class DiskJob:
    """To find which entries have files, to read them, or to remove all of the model's files."""

    id: int
    kind: Literal["find", "read", "clear"]
    entries: list[Entry] = field(default_factory=list)


@dataclass(frozen=True)
class DiskOrders:
    """Workers take these before they run the step's rows, and answer with a `DiskReport`."""

    jobs: list[DiskJob] = field(default_factory=list)
    writes: list[Entry] = field(default_factory=list)
    # The scheduler never waits for the disk to let go of memory. It calls off the jobs and the writes that use it.
    cancelled: list[int] = field(default_factory=list)
    reused: list[tuple[str, int]] = field(default_factory=list)  # Each is a group's name, and a page or a slot.


@dataclass(frozen=True)
class DiskReport:
    """What all the ranks together have done since their last report."""

    done: dict[int, list[bool]] = field(default_factory=dict)  # For each job, which entries every rank has.
    writes_ended: int = 0  # Each rank's count is added, whether it wrote the entry or not.
    bytes_written: int = 0
    shares: dict[int, float] = field(default_factory=dict)  # For each other job, the share that they have so far.
