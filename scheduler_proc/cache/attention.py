"""Paged KV: the cache groups of full attention. A request's list of pages is its block table.

Every page is free, or owned by one running request, or in the radix tree.
"""

import math
from collections.abc import Iterable
from itertools import takewhile

from vsgl.protocol.messages import PAGE_SIZE, Row
from vsgl.scheduler_proc.cache.group import CacheGroup
from vsgl.scheduler_proc.cache.pool import Pool
from vsgl.scheduler_proc.cache.radix_tree import Node, RadixTree
from vsgl.scheduler_proc.request import Request


class AttentionGroup(CacheGroup):
    """The served model's KV. Each node of the radix tree is one of its pages."""

    def __init__(self, pages: int, tree: RadixTree, caching: bool) -> None:
        self.pool = Pool(pages)
        self.tree = tree
        self.caching = caching

    @property
    def available(self) -> int:
        """How many pages are free or could be evicted."""
        return self.pool.free + len(self.tree.unlocked)

    def has_room(self, request: Request, spare: int) -> bool:
        """Whether a waiting request could start from its prefix, and leave `spare` pages."""
        # Most requests that do not fit fail this quick check, which saves walking their prefix.
        if request.uncached_tokens / PAGE_SIZE + spare > self.available:
            return False
        # A prefix page that another request has locked costs nothing. An unlocked one counts as available now,
        # so locking it costs a page.
        needed = math.ceil(len(request.tokens) / PAGE_SIZE) - sum(node.locks > 0 for node in request.prefix.path())
        return needed + spare <= self.available

    def start(self, request: Request, position: int) -> bool:
        request.pages = [node.page for node in request.prefix.path()][::-1]
        return True

    def reserve(self, request: Request, drafts: int = 0) -> bool:
        missing_slots = len(request.tokens) + drafts - len(request.pages) * PAGE_SIZE
        if missing_slots <= 0:
            return True
        needed = math.ceil(missing_slots / PAGE_SIZE)
        if needed > self.available:
            return False
        self.tree.evict(needed - self.pool.free)
        request.pages += [self.pool.take() for _ in range(needed)]
        return True

    def assign(self, request: Request, row: Row, drafts: int = 0) -> None:
        row.pages = request.pages_up_to(row.end)

    def commit(self, request: Request, row: Row) -> None:
        self._share(request)

    def restore(self, request: Request, places: dict[int, int]) -> None:
        self._share(request)

    def entries(self, request: Request, after: int) -> Iterable[tuple[int, int]]:
        return _shared_pages(request, after)

    def release(self, request: Request) -> None:
        self.pool.release(request.pages[request.prefix.length // PAGE_SIZE :])

    def evict(self, node: Node) -> None:
        self.pool.release([node.page])

    def _share(self, request: Request) -> None:
        """Move the pages that have been filled into the tree, where other requests can use them at once."""
        while self.caching and request.prefix.length + PAGE_SIZE <= request.shareable_tokens:
            start = request.prefix.length
            index = start // PAGE_SIZE
            request.prefix = self.tree.extend(request.prefix, request.page_key(start), request.pages[index])
            if request.prefix.page != request.pages[index]:  # Another request computed the same page first.
                self.pool.release([request.pages[index]])
                request.pages[index] = request.prefix.page


class DrafterAttentionGroup(CacheGroup):
    """A drafter's KV. A page number stands for the same tokens as in the served model's pool, so it owns no page.

    But a drafter runs only when its drafts are wanted, so its KV may lag.
    """

    def __init__(self, served: AttentionGroup) -> None:
        self.pool = served.pool
        self.filled = bytearray(served.pool.total)  # How many leading slots of each page have the drafter's KV.
        self.writing: dict[int, tuple[list[int], int]] = {}  # By request id, a step's pages, and how far it may write.
        self.pool.on_take.append(self._clear)

    def match(self, request: Request, node: Node, limit: int) -> int:
        """It does not matter which request computed the KV."""
        pages = request.pages
        whole = next((index for index, page in enumerate(pages) if self.filled[page] < PAGE_SIZE), len(pages) - 1)
        return min(limit, whole * PAGE_SIZE + self.filled[pages[whole]])

    def assign(self, request: Request, row: Row, drafts: int = 0) -> None:
        row.pages = request.pages_up_to(row.end)
        # By the time of `commit`, the request may have swapped one of these for another request's equal page.
        self.writing[request.id] = (request.pages_up_to(row.end + drafts), row.end + drafts)

    def commit(self, request: Request, row: Row) -> None:
        """The KV of a rejected draft does not count."""
        pages, written = self.writing.pop(request.id)
        end = max(row.end, min(written, request.computed))
        for index in range(row.start // PAGE_SIZE, math.ceil(end / PAGE_SIZE)):
            self.filled[pages[index]] = max(self.filled[pages[index]], min(PAGE_SIZE, end - index * PAGE_SIZE))

    def release(self, request: Request) -> None:
        self.writing.pop(request.id, None)

    def restore(self, request: Request, places: dict[int, int]) -> None:
        for page in places.values():
            self.filled[page] = PAGE_SIZE

    def entries(self, request: Request, after: int) -> Iterable[tuple[int, int]]:
        return takewhile(lambda entry: self.filled[entry[1]] == PAGE_SIZE, _shared_pages(request, after))

    def _clear(self, page: int) -> None:
        self.filled[page] = 0


def _shared_pages(request: Request, after: int) -> Iterable[tuple[int, int]]:
    ends = range(after + PAGE_SIZE, request.prefix.length + 1, PAGE_SIZE)
    return ((end, request.pages[end // PAGE_SIZE - 1]) for end in ends)
