"""Snapshots of the scheduler for the web page. Nothing is recorded unless it has asked in the last few seconds."""

import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Container

from vsgl.protocol.messages import PAGE_SIZE, Step, StepResult
from vsgl.protocol.snapshot import (
    RECORD_SECONDS,
    SNAPSHOT_STEPS,
    Branch,
    PageCounts,
    Prefill,
    RowSummary,
    Snapshot,
    StepSummary,
)
from vsgl.scheduler_proc.cache.radix_tree import Node, RadixTree
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.scheduler_proc.speculation import accepted_drafts

MAX_BRANCHES = 24
RECENT_PAGES = 4000  # Of the pages that no request reads, only this many are told apart by when they were last used.


class SnapshotRecorder:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.record_until = 0.0
        self.requested = False
        self.steps: deque[StepSummary] = deque(maxlen=SNAPSHOT_STEPS)

    def request(self) -> None:
        self.record_until = time.time() + RECORD_SECONDS
        self.requested = True

    def record(self, step: Step, result: StepResult) -> None:
        if result.progress and (now := time.time()) < self.record_until:
            rows = []
            for row, progress in zip(step.rows_in(result), result.progress, strict=True):
                # A layered chunk's tokens are shared out among its steps, so that the page shows each token once.
                tokens = math.ceil(len(row.tokens) * row.depth(self.scheduler.budget.layering.layers))
                accepted = accepted_drafts(progress) if row.kind == "verify" else 0
                rows.append(RowSummary(row.id, row.kind, tokens, accepted))
            self.steps.append(StepSummary(now, result.seconds, rows))

    def take(self) -> Snapshot | None:
        """A snapshot, if one has been requested since the last."""
        if not self.requested:
            return None
        cache = self.scheduler.cache
        prefills = [
            Prefill(request.prompt_tokens, request.computed, len(request.tokens))
            for request in self.scheduler.running
            if request.prefilling
        ]
        pages = PageCounts(
            cache.pages.pool.total - cache.pages.available, len(cache.tree.unlocked), cache.pages.pool.free
        )
        tree = list_branches(cache.tree, cache.snapshots)
        snapshot = Snapshot(list(self.steps), tree, prefills, pages)
        self.steps.clear()
        self.requested = False
        return snapshot


def list_branches(tree: RadixTree, with_state: Container[Node]) -> list[Branch]:
    """The branches that running requests read, and then those that were used last, in depth-first order."""
    recent = {node: age for age, node in enumerate(itertools.islice(reversed(tree.unlocked), RECENT_PAGES))}

    def age(node: Node) -> int:
        return -1 if node.locks else recent.get(node, RECENT_PAGES)

    # Each candidate is (its age, a number that breaks ties, its first node, the place of the branch above it).
    candidates: list[tuple[int, int, Node, tuple[int, ...]]] = []
    numbers = itertools.count()

    def offer_children(node: Node, place: tuple[int, ...]) -> None:
        for child in heapq.nsmallest(MAX_BRANCHES, node.children.values(), key=age):
            heapq.heappush(candidates, (age(child), next(numbers), child, place))

    # A branch's place is its parent's and one number more, so sorting by place puts each branch under its parent.
    branches: dict[tuple[int, ...], Branch] = {}
    offer_children(tree.root, ())
    while candidates and len(branches) < MAX_BRANCHES:
        _, _, first, above = heapq.heappop(candidates)
        nodes = _run_from(first)
        states = [node.length for node in nodes if node in with_state]
        place = (*above, len(branches))
        branches[place] = Branch(first.length - PAGE_SIZE, len(nodes) * PAGE_SIZE, first.locks, states)
        offer_children(nodes[-1], place)
    return [branches[place] for place in sorted(branches)]


def _run_from(first: Node) -> list[Node]:
    """The pages from this one on, up to a fork or to where some of its readers stop."""
    nodes = [first]
    while len(nodes[-1].children) == 1:
        (child,) = nodes[-1].children.values()
        if child.locks != first.locks:
            break
        nodes.append(child)
    return nodes
