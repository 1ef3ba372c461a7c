"""All of the workers' memory as one thing: the radix tree, and a `CacheGroup` for each `CacheSpec` that they report.

A request can go on only from a position that every group of a model has, and can run a step only if every group has
room for it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import assert_never

from vsgl.protocol.counts import Counts
from vsgl.protocol.messages import PAGE_SIZE, CacheSpec, Row
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.cache.attention import AttentionGroup, DrafterAttentionGroup
from vsgl.scheduler_proc.cache.group import CacheGroup
from vsgl.scheduler_proc.cache.radix_tree import Node, RadixTree
from vsgl.scheduler_proc.cache.state import StateGroup
from vsgl.scheduler_proc.cache.window import WindowGroup
from vsgl.scheduler_proc.request import Request
from vsgl.scheduler_proc.token_budget import work


@dataclass(frozen=True)
class ModelGroups:
    """The groups of one model, the served one or the drafter. Each method is `CacheGroup`'s, for all of them."""

    named: dict[str, CacheGroup]

    @property
    def groups(self) -> list[CacheGroup]:
        return list(self.named.values())

    def match(self, request: Request, node: Node, limit: int) -> int:
        for group in self.groups:
            limit = group.match(request, node, limit)
        return limit

    def match_stored(self, stored: dict[str, set[int]], start: int, limit: int) -> int:
        for name, group in self.named.items():  # Only the last group may have gaps.
            limit = group.match_stored(stored.get(name, ()), start, limit)
        return limit if self.named else start

    def start(self, request: Request, position: int) -> bool:
        return all(group.start(request, position) for group in self.groups)

    def reserve(self, request: Request, drafts: int = 0) -> bool:
        return all(group.reserve(request, drafts) for group in self.groups)

    def assign(self, request: Request, row: Row, drafts: int = 0) -> None:
        for group in self.groups:
            group.assign(request, row, drafts)

    def assign_ahead(self, request: Request, row: Row, next_row: Row) -> bool:
        """Attention is asked last, so that it takes no page for a step that another group refuses."""
        return all(group.assign_ahead(request, row, next_row) for group in reversed(self.groups))

    def commit(self, request: Request, row: Row) -> None:
        for group in self.groups:
            group.commit(request, row)


class Cache:
    def __init__(self, config: EngineConfig, specs: Sequence[CacheSpec], attention_doubles_at: float) -> None:
        self.work_up_to: Callable[[int], float] = lambda end: work(0, end, attention_doubles_at)
        self.counts = Counts()  # What has been counted since `take_counts`.
        max_cached = specs[0].size if config.max_cache_tokens is None else config.max_cache_tokens // PAGE_SIZE
        self.tree = RadixTree(max_cached, on_evicted=self._evict, saved_work=self._saved_work)
        self.pages = AttentionGroup(specs[0].size, self.tree, config.caching)
        self.groups = {spec.name: self._new_group(spec, config) for spec in specs}
        self.served = ModelGroups({spec.name: self.groups[spec.name] for spec in specs if spec.owner == "model"})
        self.drafter = ModelGroups({spec.name: self.groups[spec.name] for spec in specs if spec.owner == "drafter"})

    @property
    def most_drafts(self) -> int:
        return min(group.most_drafts for group in self.groups.values())

    @property
    def snapshots(self) -> set[Node]:
        return {node for group in self.served.groups for node in group.snapshots}

    def match(self, waiting: Iterable[Request]) -> None:
        """Update each waiting request's cached prefix. Hundreds may wait, so skip any whose last node is unchanged."""
        for request in waiting:
            if request.matched_at < request.matched.changed_at:
                request.matched = self.tree.match(request.page_key, request.reusable_tokens, request.matched)
                request.matched_at = self.tree.clock
            request.prefix = request.matched.up_to(self.served.match(request, request.matched, request.matched.length))

    def admit(self, request: Request, spare_pages: int) -> bool:
        """Give a request its cached prefix and room for its other tokens, if that leaves so many pages."""
        self.match([request])  # The requests admitted since the last match may have evicted some of its prefix.
        if not self.pages.has_room(request, spare_pages):
            return False
        if not self.served.start(request, request.prefix.length):
            self._release_groups(request)
            request.pages = []
            return False
        self.tree.lock(request.prefix)
        request.computed = request.prefix.length
        return self.served.reserve(request)

    def release(self, request: Request, save: Callable[[Request], None]) -> None:
        """Free what a running request owns, and leave its prefix to the cache, once `save` has seen what stays."""
        self._release_groups(request)
        save(request)
        self.tree.unlock(request.prefix)
        request.drop_kv()

    def flush(self) -> dict[str, list[int]]:
        """Empty the cache. Returns, by the name of its group, all that is free and has ever been written to."""
        counted = self.take_counts()  # What a flush removes does not count as evicted.
        self.tree.evict(self.tree.size)
        self.tree.ghosts.clear()
        self.counts = counted
        return {name: list(group.pool.returned) for name, group in self.groups.items() if group.pool.returned}

    def take_counts(self) -> Counts:
        counts = self.counts
        self.counts = Counts()
        return counts

    def _new_group(self, spec: CacheSpec, config: EngineConfig) -> CacheGroup:
        """A new kind of memory is one more case here."""
        match spec.kind:
            case "attention" | "window" if spec.owner == "drafter":  # A small model may as well keep all its pages.
                return DrafterAttentionGroup(self.pages)
            case "attention":
                return self.pages
            case "window":
                return WindowGroup(spec.size, spec.window, self.work_up_to)
            case "state":
                return StateGroup(
                    spec.size,
                    config.state_snapshots if config.caching else 0,
                    self.work_up_to,
                    on_evicted=lambda: self.counts.add(snapshots_evicted=1),
                )
            case unknown:
                assert_never(unknown)

    def _release_groups(self, request: Request) -> None:
        for group in self.groups.values():
            group.release(request)

    def _saved_work(self, node: Node) -> float:
        """A leaf stands for its whole branch, which wears away from there.

        That favours long prompts, which would starve short chats if they were never used again. So a branch that has
        been missed counts as much as the longest.
        """
        if not all(group.can_start_at(node) for group in self.served.groups):
            return 0
        if node.has_returned:
            return self.work_up_to(self.tree.longest)
        return self.work_up_to(node.length) - self.work_up_to(node.fork)

    def _evict(self, node: Node) -> None:
        self.counts.add(pages_evicted=1)
        for group in self.groups.values():
            group.evict(node)
