"""The cache group of recurrent state: which slots each request has, and the snapshots on the radix tree.

A recurrent layer's state sums up all the tokens so far, and cannot be rewound. So a cached prefix is of use only as far
as its last snapshot, however much KV matches beyond that. A snapshot takes as much memory as the KV of 2,000 tokens or
so, and they are therefore kept only at the ends of some pages, where a later request is likely to branch off.

Every slot is free, or owned by one running request, or a snapshot. A row starts from one slot and writes to slots that
its request owns, so nothing is ever copied. To take a snapshot, the request hands one of those over to the tree.
"""

import math
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from vsgl.protocol.messages import PAGE_SIZE, Generation, Pooling, Row
from vsgl.scheduler_proc.cache.eviction import worth
from vsgl.scheduler_proc.cache.group import INTERVAL_CHANCE, CacheGroup, branch_points
from vsgl.scheduler_proc.cache.pool import Pool
from vsgl.scheduler_proc.cache.radix_tree import Node
from vsgl.scheduler_proc.request import Request

SNAPSHOT_INTERVAL = 2048  # A snapshot is also kept at each multiple of this position.
POOLED_CHANCE = 1 / 16  # This is `INTERVAL_CHANCE` for the end of an input to embed or score, which rarely comes twice.
FIRST_SNAPSHOT = 2 * PAGE_SIZE  # None is taken before this position, since it would save almost nothing.
RECENT_SHARE = 1 / 4  # This share of the snapshots, the latest, go last. So a short chat that goes on keeps its own.
SNAPSHOT_SHARE = 2 / 3  # Lasting snapshots fill at most this much of a small pool, which leaves slots for drafts.


@dataclass
class RequestState:
    """A running request's recurrent state."""

    branch_points: set[int]  # The positions at which its snapshots are worth keeping.
    may_defer: bool  # A row whose grammar is late runs its last token again, and needs the state before that token.
    position: int = 0  # The number of tokens that the state sums up.
    source: int | None = None  # The slot that has the state: one of its own, or a snapshot. At position 0, none.
    slots: list[int] = field(default_factory=list)  # The slots that it owns.

    @property
    def least_slots(self) -> int:
        return 1 + self.may_defer


class StateGroup(CacheGroup):
    disk_spacing = 128  # A snapshot's file is large, and the turn's other snapshots lie close to its first.

    def __init__(
        self, slots: int, max_snapshots: int, work_up_to: Callable[[int], float], on_evicted: Callable[[], None]
    ) -> None:
        self.pool = Pool(slots)
        self.work_up_to = work_up_to
        self.on_evicted = on_evicted
        self.max_snapshots = min(max_snapshots, int(slots * SNAPSHOT_SHARE))
        self.states: dict[int, RequestState] = {}  # By request id.
        self.snapshots: dict[Node, int] = {}  # Each one's slot.
        self.used_at: dict[Node, int] = {}  # When each lasting one was last taken or used, by the clock.
        self.clock = 0
        self.pooled: set[Node] = set()  # Those that only one input to embed or to score has used.
        # Nobody knows where an output will end, so each request also has a snapshot at its last whole page. The next
        # one replaces it, unless another request has started from it. Until its request ends, such a snapshot takes
        # only a free slot, and does not count toward `max_snapshots`. This maps each to its request's id.
        self.provisional: dict[Node, int] = {}

    @property
    def most_drafts(self) -> int:
        return self.pool.free  # Each draft takes a slot.

    def can_start_at(self, node: Node) -> bool:
        return node in self.snapshots

    def match(self, request: Request, node: Node, limit: int) -> int:
        """That is a snapshot's position, or the request's own. A drafter's state may lag far behind."""
        state = self.states.get(request.id)
        own = state.position if state and state.position <= limit else 0
        return max(own, self._last_snapshot(node, limit).length)

    def start(self, request: Request, position: int) -> bool:
        state = self.states.get(request.id)
        is_there = state is not None and state.position == position
        return is_there or self._attach(request, request.prefix.up_to(position))

    def reserve(self, request: Request, drafts: int = 0) -> bool:
        return self._take_slots(request, drafts)

    def assign(self, request: Request, row: Row, drafts: int = 0) -> None:
        """Tell a row which slots to read and write. The slots for its drafts must have been reserved.

        The state is stored at each position from which the request might go on, so a rejected draft needs no undoing.
        """
        state = self.states[request.id]
        last = len(request.tokens) if row.sample else row.end
        first = last - 1 if state.may_defer and row.sample else last  # A deferred row runs its last token again.
        outcomes = range(first, last + drafts + 1)
        snapshots = self._lasting_positions(state, row.start, outcomes.start)
        while snapshots and not self._take_slots(request, drafts + len(snapshots), may_evict=True):
            snapshots.pop()
        last_page = outcomes.start - outcomes.start % PAGE_SIZE
        if self._may_snapshot(last_page) and row.start < last_page < outcomes.start and last_page not in snapshots:
            snapshots.append(last_page)
            self._take_slots(request, drafts + len(snapshots))  # If no slot is free, `zip` below leaves this one out.
        writable = [slot for slot in state.slots if slot != state.source or row.start not in outcomes]
        positions = [position for position in (*outcomes, *snapshots) if position > row.start]
        row.states = dict(zip(positions, writable, strict=False))
        if state.source is not None:
            row.states[row.start] = state.source

    def assign_ahead(self, request: Request, row: Row, next_row: Row) -> bool:
        """The next row updates this one's slot in place. A late grammar or a snapshot would need that slot as it is."""
        if self.states[request.id].may_defer or row.end % PAGE_SIZE == 0:
            return False
        next_row.states = dict.fromkeys((row.end, row.end + 1), row.states[row.end])
        return True

    def commit(self, request: Request, row: Row) -> None:
        """Move a request's state on, once it has taken in its row's result and shared its pages."""
        state = self.states[request.id]
        state.position = min(request.computed, max(row.states))
        state.source = row.states.get(state.position)
        for position in sorted(row.states):
            if self._may_snapshot(position) and row.start < position <= min(state.position, request.prefix.length):
                node = next(node for node in request.prefix.path() if node.length == position)
                self._take_snapshot(request, node, row.states[position])
        state.slots.sort(key=lambda slot: slot != state.source)  # The next row then updates that slot in place.
        self.pool.release(state.slots[state.least_slots :])
        del state.slots[state.least_slots :]

    def release(self, request: Request) -> None:
        """Free the slots that a request owns. Its last snapshot stays, for whatever follows its output."""
        if state := self.states.pop(request.id, None):
            self.pool.release(state.slots)
            has_no_sequel = isinstance(request.submit.task, Pooling) and not request.pending
            for node in [node for node, owner in self.provisional.items() if owner == request.id]:
                if has_no_sequel:
                    self.evict(node)
                else:
                    self._keep(node)

    def evict(self, node: Node) -> None:
        """Drop a node's snapshot, if it has one."""
        if node in self.snapshots:
            self.pool.release([self.snapshots.pop(node)])
            self.provisional.pop(node, None)
            self.pooled.discard(node)
            if self.used_at.pop(node, None):
                self.on_evicted()

    def entries(self, request: Request, after: int) -> Iterable[tuple[int, int]]:
        later = takewhile(lambda node: node.length > after, request.prefix.path())
        return [(node.length, self.snapshots[node]) for node in later if node in self.used_at][::-1]

    def positions_in_use(self, request: Request, positions: range) -> Container[int]:
        """The snapshots of a chat's earlier turns are left to age."""
        return branch_points(request)

    def match_stored(self, stored: Collection[int], start: int, limit: int) -> int:
        return max((position for position in stored if start < position <= limit), default=start)

    def places(self, request: Request, end: int) -> dict[int, int]:
        """A drafter has no slot for the request yet, and may find none."""
        has_slot = request.id in self.states or self._attach(request, request.prefix.up_to(0))
        return {end: self.states[request.id].slots[0]} if has_slot else {}

    def restore(self, request: Request, places: dict[int, int]) -> None:
        state = self.states[request.id]
        ((state.position, slot),) = places.items()
        state.source = slot
        state.branch_points.add(state.position)
        if self._may_snapshot(state.position):
            self._take_snapshot(request, request.prefix.up_to(state.position), slot)

    def _may_snapshot(self, position: int) -> bool:
        return bool(self.max_snapshots) and position >= FIRST_SNAPSHOT and position % PAGE_SIZE == 0

    def _last_snapshot(self, node: Node, limit: int) -> Node:
        """The deepest node on the path to this one that has a snapshot and at most `limit` tokens, or else the root."""
        while node.parent and not (node.length <= limit and node in self.snapshots):
            node = node.parent
        return node

    def _attach(self, request: Request, node: Node) -> bool:
        """Let a request go on from the root or from a node's snapshot, if there are slots for it."""
        task = request.submit.task
        may_defer = isinstance(task, Generation) and task.grammar is not None
        state = RequestState(branch_points(request), may_defer)
        state.position = node.length
        state.source = self.snapshots.get(node)
        earlier = self.states.get(request.id)  # A drafter may have to go back to a snapshot.
        state.slots = earlier.slots if earlier else []
        self.states[request.id] = state
        if not self._take_slots(request, may_evict=True):
            self.release(request)
            return False
        for one in reversed(list(node.path())):  # A chat that goes on also keeps its system prompt's snapshot fresh.
            if one in self.snapshots and (one is node or one.length in state.branch_points):
                self._keep(one)
        return True

    def _take_slots(self, request: Request, extra: int = 0, may_evict: bool = False) -> bool:
        """Give a request the slots that it needs and `extra` more, if there are enough."""
        state = self.states[request.id]
        missing = state.least_slots + extra - len(state.slots)
        if (lacking := missing - self.pool.free) > 0:
            victims = self._evictable()[:lacking] if may_evict else []
            if len(victims) < lacking:
                return False
            for node in victims:
                self.evict(node)
        state.slots += [self.pool.take() for _ in range(missing)]
        return True

    def _lasting_positions(self, state: RequestState, start: int, end: int) -> list[int]:
        """The positions between these two at which a snapshot is worth keeping. The branch points come first."""
        intervals = range(start - start % SNAPSHOT_INTERVAL, end, SNAPSHOT_INTERVAL)
        wanted = dict.fromkeys([*sorted(state.branch_points), *intervals])
        return [position for position in wanted if start < position < end and position >= FIRST_SNAPSHOT][
            : self.max_snapshots
        ]

    def _take_snapshot(self, request: Request, node: Node, slot: int) -> None:
        state = self.states[request.id]
        is_lasting = node.length in state.branch_points or _is_interval(node)
        for earlier in [earlier for earlier, owner in self.provisional.items() if owner == request.id]:
            self.evict(earlier)
        if node not in self.snapshots and self._take_slots(request, extra=1, may_evict=is_lasting):
            state.slots.remove(slot)
            self.snapshots[node] = slot
            self.provisional[node] = request.id
        if is_lasting and node in self.snapshots:
            task = request.submit.task
            is_shared = not isinstance(task, Pooling) or node.length <= max(task.shared_tokens, request.matched.length)
            self._keep(node, is_pooled=not is_shared and node not in self.used_at)

    def _keep(self, node: Node, is_pooled: bool = False) -> None:
        """Make a snapshot a lasting one that has just been used. Another goes if there are then too many."""
        self.clock += 1
        self.used_at[node] = self.clock
        self.pooled.discard(node)
        self.pooled.update([node] if is_pooled else [])
        self.provisional.pop(node, None)
        if (excess := len(self.used_at) - self.max_snapshots) > 0:
            for victim in [one for one in self._evictable() if one in self.used_at][:excess]:
                self.evict(victim)

    def _evictable(self) -> list[Node]:
        """The snapshots that no request will start from: the provisional ones, and then those of least worth."""
        sources = {state.source for state in self.states.values()}
        return sorted((node for node, slot in self.snapshots.items() if slot not in sources), key=self._worth)

    def _worth(self, node: Node) -> float:
        """A snapshot saves the work since the one before it.

        Those at intervals are likely to go first, so a branch point's is measured from the last branch point.
        """
        if node not in self.used_at:
            return 0
        above = (one for one in node.path() if one is not node and one in self.used_at)
        before = next((one.length for one in above if _is_interval(node) or not _is_interval(one)), 0)
        saved_work = self.work_up_to(node.length) - self.work_up_to(before)
        age = self.clock - self.used_at[node]
        if age <= RECENT_SHARE * self.max_snapshots:
            return math.inf
        chance = POOLED_CHANCE if node in self.pooled else INTERVAL_CHANCE if _is_interval(node) else 1
        return worth(saved_work * chance, age)


def _is_interval(node: Node) -> bool:
    return node.length % SNAPSHOT_INTERVAL == 0
