"""Snapshots of the scheduler for the web page. Nothing is recorded unless it has asked in the last few seconds."""

import time
from collections import deque
from itertools import islice

from vsgl.protocol.messages import Step, StepResult
from vsgl.protocol.status import SNAPSHOT_STEPS, Branch, Snapshot, StepSummary
from vsgl.scheduler_proc.radix_cache import Node

RECORD_SECONDS = 3.0
# With these limits, a large tree costs no more to show than a small one.
MAX_BRANCHES = 40
MAX_CHILDREN = 10
MAX_PAGES = 4000


class SnapshotRecorder:
    def __init__(self, root: Node) -> None:
        self.root = root
        self.record_until = 0.0
        self.requested = False
        self.steps: deque[StepSummary] = deque(maxlen=SNAPSHOT_STEPS)

    def request(self) -> None:
        self.record_until = time.time() + RECORD_SECONDS
        self.requested = True

    def record(self, step: Step, result: StepResult) -> None:
        if result.progress and (now := time.time()) < self.record_until:
            rows = [(row.id, row.kind, len(row.tokens)) for row in step.rows_in(result)]
            self.steps.append(StepSummary(now, result.seconds, rows))

    def take(self) -> Snapshot | None:
        """A snapshot, if one has been requested since the last."""
        if not self.requested:
            return None
        snapshot = Snapshot(list(self.steps), _branches(self.root))
        self.steps.clear()
        self.requested = False
        return snapshot


def _branches(root: Node) -> list[Branch]:
    """Walk the tree depth first, and take the newest child of a fork first."""
    branches: list[Branch] = []
    stack = _newest_children(root, depth=0)
    pages_seen = 0
    while stack and len(branches) < MAX_BRANCHES and pages_seen < MAX_PAGES:
        node, start, depth = stack.pop()
        readers = node.locks
        while len(node.children) == 1:
            (node,) = node.children.values()
            pages_seen += 1
        branches.append(Branch(depth, node.length - start, readers))
        stack += _newest_children(node, depth + 1)
    return branches


def _newest_children(node: Node, depth: int) -> list[tuple[Node, int, int]]:
    """Each as (child, the position at which it starts, its depth), with the newest last."""
    newest = islice(reversed(node.children.values()), MAX_CHILDREN)
    return [(child, node.length, depth) for child in newest][::-1]
