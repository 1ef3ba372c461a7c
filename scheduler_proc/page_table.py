"""Paged KV: which pages each request has. A request's list of pages is its block table.

Every page is free, or owned by one running request, or in the radix tree. The scheduler handles only page numbers.
The KV itself is in the workers. A hybrid model also has recurrent state, whose slots come and go with the pages.
"""

import math
from collections.abc import Iterable

from vsgl.protocol.messages import PAGE_SIZE, Step
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.pool import Pool
from vsgl.scheduler_proc.radix_cache import RadixTree
from vsgl.scheduler_proc.request import Request
from vsgl.scheduler_proc.state_table import StateTable


class PageTable:
    def __init__(self, config: EngineConfig, pages: int, state_slots: int, draft_state_slots: int) -> None:
        self.pool = Pool(pages)
        self.tree = RadixTree()
        self.caching = config.caching
        # The draft model's KV has the same page numbers, but may lag. It fills this many leading slots of each page.
        self.drafted = bytearray(pages)
        self.max_cached = pages if config.max_cache_tokens is None else config.max_cache_tokens // PAGE_SIZE
        snapshots = config.state_snapshots if self.caching else 0
        self.states = StateTable(state_slots, snapshots) if state_slots else None
        self.draft_states = StateTable(draft_state_slots, snapshots) if draft_state_slots else None
        self.state_tables = [states for states in (self.states, self.draft_states) if states]

    @property
    def available(self) -> int:
        """How many pages are free or could be evicted."""
        return self.pool.free + len(self.tree.unlocked)

    def match_all(self, waiting: Iterable[Request]) -> None:
        """Update each waiting request's cached prefix. Hundreds may wait, so skip any whose last node is unchanged."""
        for request in waiting:
            if request.matched_at < request.matched.changed_at:
                request.matched = self.tree.match(request.page_key, request.reusable_tokens, request.matched)
                request.matched_at = self.tree.clock
            matched = request.matched
            request.prefix = self.states.last_snapshot(matched, matched.length) if self.states else matched

    def attach(self, request: Request, spare: int) -> bool:
        """Give a request its cached prefix and pages for its other tokens, if that leaves `spare` pages."""
        self.match_all([request])  # The requests admitted since the last match may have evicted some of its prefix.
        # Most requests that do not fit fail this quick check, which saves walking their prefix.
        if request.uncached_tokens / PAGE_SIZE + spare > self.available:
            return False
        path = list(request.prefix.path())
        # A prefix page that another request has locked costs nothing. An unlocked one counts as available now,
        # so locking it costs a page.
        needed = math.ceil(len(request.tokens) / PAGE_SIZE) - sum(node.locks > 0 for node in path)
        if needed + spare > self.available or (self.states and not self.states.attach(request, request.prefix)):
            return False
        self.tree.lock(request.prefix)
        request.pages = [node.page for node in reversed(path)]
        request.computed = request.prefix.length
        return self.grow(request)

    def grow(self, request: Request, ahead: int = 0) -> bool:
        """Give a request the pages for all of its tokens and `ahead` more, if there are enough."""
        missing_slots = len(request.tokens) + ahead - len(request.pages) * PAGE_SIZE
        if missing_slots <= 0:
            return True
        needed = math.ceil(missing_slots / PAGE_SIZE)
        if needed > self.available:
            return False
        self._evict(needed - self.pool.free)
        for _ in range(needed):
            request.pages.append(self.pool.take())
            self.drafted[request.pages[-1]] = 0
        return True

    def share(self, request: Request) -> None:
        """Move the pages that a step has filled into the tree, where other requests can use them at once."""
        while self.caching and request.prefix.length + PAGE_SIZE <= request.shareable_tokens:
            start = request.prefix.length
            index = start // PAGE_SIZE
            request.prefix = self.tree.extend(request.prefix, request.page_key(start), request.pages[index])
            if request.prefix.page != request.pages[index]:  # Another request computed the same page first.
                self.pool.release([request.pages[index]])
                request.pages[index] = request.prefix.page
            self._evict(self.tree.size - self.max_cached)

    def detach(self, request: Request) -> None:
        """Free the pages that a request owns, and leave its prefix to the cache."""
        self.pool.release(request.pages[request.prefix.length // PAGE_SIZE :])
        for states in self.state_tables:
            states.detach(request)
        self.tree.unlock(request.prefix)
        self._evict(self.tree.size - self.max_cached)
        request.drop_kv()

    def drafted_tokens(self, request: Request) -> int:
        """How many of a request's leading tokens have the draft model's KV, whichever request computed it."""
        pages = request.pages
        whole = next((index for index, page in enumerate(pages) if self.drafted[page] < PAGE_SIZE), len(pages) - 1)
        return whole * PAGE_SIZE + self.drafted[pages[whole]]

    def mark_drafted(self, pages: list[int], start: int, end: int) -> None:
        """Note that the draft model's KV in a block table now reaches from `start` on to `end`."""
        for index in range(start // PAGE_SIZE, math.ceil(end / PAGE_SIZE)):
            self.drafted[pages[index]] = max(self.drafted[pages[index]], min(PAGE_SIZE, end - index * PAGE_SIZE))

    def flush(self, step: Step) -> None:
        """Empty the cache, and let this step give back the memory of all that is free and has ever been written to."""
        self._evict(self.tree.size)
        step.release[:] = self.pool.returned
        step.release_states[:] = self.states.pool.returned if self.states else []
        step.release_draft_states[:] = self.draft_states.pool.returned if self.draft_states else []

    def _evict(self, count: int) -> None:
        for node in self.tree.evict(count):
            self.pool.release([node.page])
            for states in self.state_tables:
                states.forget(node)
