"""The latest that the scheduler has shown of itself, kept for whoever watches."""

import time
from collections import deque

from vsgl.protocol.views import STEPS_SHOWN, BranchView, SchedulerView, StepView

ASK_SECONDS = 0.4  # However many watch, the scheduler is asked no more often.


class LatestView:
    def __init__(self) -> None:
        self.steps: deque[StepView] = deque(maxlen=STEPS_SHOWN)
        self.tree: list[BranchView] = []
        self.asked_at = 0.0

    def add(self, view: SchedulerView | None) -> None:
        if view:
            self.steps += view.steps
            self.tree = view.tree

    def since(self, after: float) -> SchedulerView:
        return SchedulerView([step for step in self.steps if step.time > after], self.tree)

    def is_due(self) -> bool:
        if due := time.monotonic() > self.asked_at + ASK_SECONDS:
            self.asked_at = time.monotonic()
        return due
