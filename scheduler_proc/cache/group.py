"""`CacheGroup`: what the scheduler asks of each kind of memory that a model keeps for a request's tokens."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable

from vsgl.protocol.messages import PAGE_SIZE, Generation, Pooling, Row
from vsgl.scheduler_proc.cache.pool import Pool
from vsgl.scheduler_proc.cache.radix_tree import Node
from vsgl.scheduler_proc.request import Request

# Some groups keep a request's memory only at its branch points, and at intervals. A later request is this much less
# likely to start from one of the second kind.
INTERVAL_CHANCE = 1 / 4


class CacheGroup(ABC):
    """A request is matched and started once. Each of its steps then reserves, assigns and commits, until its release.

    `drafts` is how many tokens a step runs beyond the request's own. The request may go on from any of them.
    The defaults are those of a group that has all that the radix tree has, and that never runs out of room.
    """

    pool: Pool  # The pages or slots that the workers have for this group.
    snapshots: Collection[Node] = ()  # If a request can go on only from some nodes, these are they.
    disk_spacing = PAGE_SIZE  # An entry is written to disk only if it lies this far beyond the last that was.

    @property
    def most_drafts(self) -> int:
        """The most drafts that it is worth proposing for one more row."""
        return sys.maxsize

    def can_start_at(self, node: Node) -> bool:
        return True

    def match(self, request: Request, node: Node, limit: int) -> int:
        """The last position up to `limit` from which the request can go on, given the path to this node."""
        return limit

    def start(self, request: Request, position: int) -> bool:
        """Let the request go on from a position that `match` gave, if there is room for it."""
        return True

    def reserve(self, request: Request, drafts: int = 0) -> bool:
        """Make room for all of the request's tokens and so many drafts, if there is enough."""
        return True

    @abstractmethod
    def assign(self, request: Request, row: Row, drafts: int = 0) -> None:
        """Tell a row where to read and write. The room for it has been reserved."""

    def assign_ahead(self, request: Request, row: Row, next_row: Row) -> bool:
        """Reserve and assign for a decode row that follows one that still runs, unless that needs its result."""
        if has_room := self.reserve(request, drafts=1):
            self.assign(request, next_row)
        return has_room

    @abstractmethod
    def commit(self, request: Request, row: Row) -> None:
        """Take note of what the row has written. The request has taken in its result."""

    @abstractmethod
    def release(self, request: Request) -> None:
        """Free what the request owns, if it owns anything."""

    def evict(self, node: Node) -> None:  # noqa: B027
        """Free what hangs on a node that has left the radix tree."""

    # The rest is for the disk tier. An entry is a page or a snapshot, and its position is where its tokens end.

    @abstractmethod
    def entries(self, request: Request, after: int) -> Iterable[tuple[int, int]]:
        """The position and the number of each entry on the request's prefix that will not change, in order."""

    def positions_in_use(self, request: Request, positions: range) -> Container[int]:
        """Those of a request's entries that count as used by it, so that their files are kept."""
        return positions

    def match_stored(self, stored: Collection[int], start: int, limit: int) -> int:
        """The last position up to `limit` that a request can reach from `start`, by reading entries at `stored`."""
        while start + PAGE_SIZE <= limit and start + PAGE_SIZE in stored:
            start += PAGE_SIZE
        return start

    def places(self, request: Request, end: int) -> dict[int, int]:
        """By position, where each entry is read into, to take a request from its prefix to `end`."""
        first = request.prefix.length // PAGE_SIZE
        return {(index + 1) * PAGE_SIZE: request.pages[index] for index in range(first, end // PAGE_SIZE)}

    @abstractmethod
    def restore(self, request: Request, places: dict[int, int]) -> None:
        """This is `commit`, for entries that have been read."""


def branch_points(request: Request) -> set[int]:
    """Where a later request is likely to leave this one's tokens."""
    task = request.submit.task
    assert isinstance(task, Generation | Pooling)
    foreseen = task.turn_ends if isinstance(task, Generation) else (task.shared_tokens,)
    # Another choice of the same prompt branches before its last token. Where the KV of an earlier request matches
    # beyond where this one can start, two requests have branched already.
    points = {*(point - request.lookahead for point in foreseen), request.prompt_tokens - 1, request.matched.length}
    return {point - point % PAGE_SIZE for point in points}
