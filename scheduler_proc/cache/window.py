"""The cache group of sliding windows: a pool of pages that a request gives back as its window moves on.

A request can go on from a position only if the pages of the window before it are there. Those hang on the nodes of the
radix tree. As with a hybrid model's snapshots, they are kept where a later request is likely to branch off, and at
intervals. A few other pages are kept too, the last to have left a window. The rest are freed.

Every page is free, or owned by one running request, or hangs on a node. A request locks the nodes whose pages it holds.
It takes pages only for one row at a time, so it has a claim to as many as it may need at once.
"""

import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice, takewhile

from vsgl.protocol.messages import PAGE_SIZE, WINDOW_CHUNK, Row, pages_in_window
from vsgl.scheduler_proc.cache.eviction import EvictionQueue
from vsgl.scheduler_proc.cache.group import INTERVAL_CHANCE, CacheGroup, branch_points
from vsgl.scheduler_proc.cache.pool import Pool
from vsgl.scheduler_proc.cache.radix_tree import Node
from vsgl.scheduler_proc.request import Request

# A window is also kept at each multiple of this many windows, or of this many pages if that is more.
INTERVAL_WINDOWS = 4
INTERVAL_PAGES = 64
SPARE_PAGES = 128  # So many of the other pages are kept. An edit near a prompt's end is then a hit too.


@dataclass
class RequestWindow:
    """A running request's part of the pool. A page's index is its place in the block table."""

    branch_points: set[int]
    shared: int  # Its pages before this position have been offered to the tree.
    claim: int = 0
    pages: dict[int, int] = field(default_factory=dict)  # By index.
    nodes: dict[int, Node] = field(default_factory=dict)  # By index, the nodes of the pages that it does not own.


class WindowGroup(CacheGroup):
    disk_spacing = -sys.maxsize  # A request's last window may start before the pages that were written last.

    def __init__(self, pages: int, window: int, work_up_to: Callable[[int], float]) -> None:
        self.pool = Pool(pages)
        self.reach = pages_in_window(window)
        self.interval = max(INTERVAL_PAGES, INTERVAL_WINDOWS * self.reach) * PAGE_SIZE
        self.windows: dict[int, RequestWindow] = {}  # By request id.
        self.claimed = 0
        self.cached: dict[Node, int] = {}  # The page that hangs on each node.
        self.locks: Counter[Node] = Counter()
        self.chances: dict[Node, float] = {}  # For those that are meant to stay, how likely they are to be needed.
        # A cached page that is not locked is in one of these two.
        self.lasting = EvictionQueue[Node](lambda node: work_up_to(node.length) * self.chances[node])
        self.spare: OrderedDict[Node, None] = OrderedDict()
        self.clock = 0

    def can_start_at(self, node: Node) -> bool:
        """This is asked very often, so it looks only at the window's last page."""
        return node in self.cached or not self.reach

    def match(self, request: Request, node: Node, limit: int) -> int:
        position = node.up_to(limit).length
        for one in node.up_to(limit).path():
            if one.length <= position - self.reach * PAGE_SIZE:
                break
            if one not in self.cached:
                position = one.length - PAGE_SIZE
        return position

    def start(self, request: Request, position: int) -> bool:
        window = self.windows[request.id] = RequestWindow(branch_points(request) | {position}, shared=position)
        if not self._claim(window, self._need(request, position)):
            return False
        self.clock += 1
        for node in islice(request.prefix.path(), self.reach):
            self._hold(window, node)
        return True

    def reserve(self, request: Request, drafts: int = 0) -> bool:
        window = self.windows[request.id]
        need = self._need(request, max(request.computed, window.shared), drafts)
        return self._claim(window, max(need, len(window.pages)))

    def assign(self, request: Request, row: Row, drafts: int = 0) -> None:
        window = self.windows[request.id]
        seen = range(self._first_index(row.start), math.ceil(row.end / PAGE_SIZE))
        self._drop(window, [index for index in window.pages if index >= seen.stop])
        pages = [self._page_at(window, index) for index in seen]
        row.window_pages = pages[:1] * seen.start + pages

    def commit(self, request: Request, row: Row) -> None:
        self._move_on(request)

    def release(self, request: Request) -> None:
        """Its last window stays, for whatever follows its output."""
        window = self.windows.pop(request.id)
        window.branch_points.add(request.prefix.length)
        for node in window.nodes.values():
            self._judge(window, node)
        self._drop(window, list(window.pages))
        self.claimed -= window.claim

    def evict(self, node: Node) -> None:
        if node in self.cached:
            self.lasting.discard(node)
            self.spare.pop(node, None)
            self.chances.pop(node, None)
            self.pool.release([self.cached.pop(node)])

    def entries(self, request: Request, after: int) -> Iterable[tuple[int, int]]:
        if request.id not in self.windows:  # It has just been released, and so its last window is meant to stay.
            after = min(after, request.prefix.length - self.reach * PAGE_SIZE)
        later = takewhile(lambda node: node.length > after, request.prefix.path())
        return [(node.length, self.cached[node]) for node in later if node in self.chances][::-1]

    def match_stored(self, stored: Collection[int], start: int, limit: int) -> int:
        """The request holds the window before `start`."""
        position = limit - limit % PAGE_SIZE
        for end in range(position, start, -PAGE_SIZE):
            if end <= position - self.reach * PAGE_SIZE:
                break
            if end not in stored:
                position = end - PAGE_SIZE
        return max(start, position)

    def places(self, request: Request, end: int) -> dict[int, int]:
        window = self.windows[request.id]
        wanted = range(max(self._first_index(end), window.shared // PAGE_SIZE), end // PAGE_SIZE)
        # After a damaged file, this is asked again for an earlier end.
        self._drop(window, [index for index in window.pages if index >= wanted.stop])
        return {(index + 1) * PAGE_SIZE: self._page_at(window, index) for index in wanted}

    def restore(self, request: Request, places: dict[int, int]) -> None:
        self.windows[request.id].branch_points.add(request.computed)
        self._move_on(request)

    def _first_index(self, position: int) -> int:
        """The first page that a request holds there. It is all that the first token of that position's page sees."""
        return max(0, position // PAGE_SIZE - self.reach)

    def _need(self, request: Request, position: int, drafts: int = 0) -> int:
        """Limit the request's next row, and return the most pages that it may then hold.

        A row takes at most half of the room that others have left, so that their windows can still grow. But it may
        always have a window's worth, which a request also needs while it is being read from disk.
        """
        room = self.pool.total - self.claimed + self.windows[request.id].claim - self.reach - 1
        ahead = max(1, self.reach, min(room // 2, WINDOW_CHUNK // PAGE_SIZE)) * PAGE_SIZE
        request.longest_row = min(WINDOW_CHUNK, ahead)
        end = min(len(request.tokens), position + ahead) + drafts
        return math.ceil(end / PAGE_SIZE) - self._first_index(position)

    def _claim(self, window: RequestWindow, pages: int) -> bool:
        if has_room := self.claimed - window.claim + pages <= self.pool.total:
            self.claimed += pages - window.claim
            window.claim = pages
        return has_room

    def _page_at(self, window: RequestWindow, index: int) -> int:
        if index not in window.pages:
            if not self.pool.free:
                self.evict(next(iter(self.spare)) if self.spare else self.lasting.pop(self.clock))
            window.pages[index] = self.pool.take()
        return window.pages[index]

    def _move_on(self, request: Request) -> None:
        """Hang the request's finished pages on its new nodes, and let go of those that have left its window."""
        window = self.windows[request.id]
        for node in takewhile(lambda node: node.length > window.shared, request.prefix.path()):
            if (own := window.pages.get(node.length // PAGE_SIZE - 1)) is not None:
                if self.cached.setdefault(node, own) != own:  # Another request computed the same page first.
                    self.pool.release([own])
                self._hold(window, node)
        window.shared = request.prefix.length
        first = self._first_index(request.computed)
        self._drop(window, [index for index in window.pages if index < first])

    def _hold(self, window: RequestWindow, node: Node) -> None:
        index = node.length // PAGE_SIZE - 1
        window.pages[index] = self.cached[node]
        window.nodes[index] = node
        self.locks[node] += 1
        self.lasting.discard(node)
        self.spare.pop(node, None)
        self._judge(window, node)

    def _judge(self, window: RequestWindow, node: Node) -> None:
        """A page is meant to stay if it is in the window before a branch point or an interval's end."""
        span = self.reach * PAGE_SIZE
        if any(0 <= point - node.length < span for point in window.branch_points):
            self.chances[node] = 1
        elif -node.length % self.interval < span:
            self.chances.setdefault(node, INTERVAL_CHANCE)

    def _drop(self, window: RequestWindow, indices: list[int]) -> None:
        for index in sorted(indices):
            page = window.pages.pop(index)
            if not (node := window.nodes.pop(index, None)):
                self.pool.release([page])
                continue
            self.locks[node] -= 1
            if self.locks[node]:
                continue
            del self.locks[node]
            if node in self.chances:
                self.lasting.add(node, self.clock)
            else:
                self.spare[node] = None
        while len(self.spare) > SPARE_PAGES:
            self.evict(next(iter(self.spare)))
