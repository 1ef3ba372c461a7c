"""`CacheGroup`: what the scheduler asks of each kind of memory that a model keeps for a request's tokens."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection

from vsgl.protocol.messages import Row
from vsgl.scheduler_proc.cache.pool import Pool
from vsgl.scheduler_proc.cache.radix_tree import Node
from vsgl.scheduler_proc.request import Request


class CacheGroup(ABC):
    """A request is matched and started once. Each of its steps then reserves, assigns and commits, until its release.

    `drafts` is how many tokens a step runs beyond the request's own. The request may go on from any of them.
    The defaults are those of a group that has all that the radix tree has, and that never runs out of room.
    """

    pool: Pool  # The pages or slots that the workers have for this group.
    snapshots: Collection[Node] = ()  # If a request can go on only from some nodes, these are they.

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
