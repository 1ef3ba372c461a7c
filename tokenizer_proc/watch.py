"""Answering whoever watches. One of them waits for a fresh view of the scheduler, and any others get the last."""

import time
from collections import deque
from collections.abc import Callable

from vsgl.protocol.calls import Watched
from vsgl.protocol.messages import Show
from vsgl.protocol.views import STEPS_SHOWN, BranchView, SchedulerView, StepView
from vsgl.tokenizer_proc.links import Caller, Links

ASK_SECONDS = 0.4  # However many watch, the scheduler is asked no more often.


class Watchers:
    def __init__(self, links: Links, with_figures: Callable[[SchedulerView], Watched]) -> None:
        self.links, self.with_figures = links, with_figures
        self.steps: deque[StepView] = deque(maxlen=STEPS_SHOWN)
        self.tree: list[BranchView] = []
        self.asked_at = 0.0
        self.waiting: tuple[Caller, float] | None = None

    def ask(self, caller: Caller, after: float, has_scheduler: bool) -> None:
        """For the steps since `after`."""
        if has_scheduler and not self.waiting and time.monotonic() > self.asked_at + ASK_SECONDS:
            self.waiting, self.asked_at = (caller, after), time.monotonic()
            self.links.to_scheduler(Show())
        else:
            self._answer(caller, after)

    def on_view(self, view: SchedulerView) -> None:
        self.steps += view.steps
        self.tree = view.tree
        if self.waiting:
            self._answer(*self.waiting)
            self.waiting = None

    def _answer(self, caller: Caller, after: float) -> None:
        view = SchedulerView([step for step in self.steps if step.time > after], self.tree)
        self.links.reply(caller, self.with_figures(view))
