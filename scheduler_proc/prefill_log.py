"""Saying in the log how far a long prompt has been read, and how long the rest will take.

A later token attends to more before it, so tokens get slower and their count is a poor measure of what is left. The
estimate is therefore made in the token budget's units of work. Its speed is the one that this prompt has had since its
last line, which allows for the other requests that share its steps. The clock is the sum of the steps' times.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from vsgl.protocol.messages import Row
from vsgl.runtime import log
from vsgl.scheduler_proc.request import Request
from vsgl.scheduler_proc.token_budget import work

QUIET_SECONDS = 5.0  # The least time between two lines, and for which a prompt is read before it has one.


@dataclass(frozen=True)
class Mark:
    """How far a prompt had been read at some time. A layered chunk counts by the share of its layers that are done."""

    time: float
    tokens: float
    work: float


class PrefillLog:
    def __init__(self, attention_doubles_at: float, layers: int) -> None:
        self.attention_doubles_at = attention_doubles_at
        self.layers = layers
        self.now = 0.0
        self.logged_at = 0.0
        self.marks: dict[int, Mark] = {}  # By request, where its prefill began or had its last line.

    def record(self, rows: list[Row], seconds: float, requests: Mapping[int, Request]) -> None:
        """Take in a step that has run. Its rows have the oldest request first, so that one gets the line."""
        began = self.now
        self.now += seconds
        for row in rows:
            if row.kind != "prefill" or row.id not in requests:
                continue
            last = self.marks.setdefault(row.id, Mark(began, row.start, self._work(0, row.start)))
            if self.now - max(last.time, self.logged_at) < QUIET_SECONDS:
                continue
            mark = self._mark_after(row)
            total = requests[row.id].prompt_tokens
            if last.tokens < mark.tokens < total:
                self._say(last, mark, total)
                self.marks[row.id] = mark
                self.logged_at = self.now

    def forget(self, request: Request) -> None:
        """It has ended or has been preempted."""
        self.marks.pop(request.id, None)

    def _mark_after(self, row: Row) -> Mark:
        share = row.end_layer / (self.layers - 1) if row.end_layer else 1  # The last layer costs almost nothing.
        done = self._work(0, row.start) + share * self._work(row.start, len(row.tokens))
        return Mark(self.now, row.start + share * len(row.tokens), done)

    def _say(self, last: Mark, mark: Mark, total: int) -> None:
        seconds = mark.time - last.time
        speed = (mark.tokens - last.tokens) / seconds
        left = (self._work(0, total) - mark.work) * seconds / (mark.work - last.work)
        log.info(
            "reading a prompt: %s tokens (%d%%), %s tokens/s, about %s left",
            f"{int(mark.tokens):,} of {total:,}",
            100 * mark.tokens / total,
            f"{speed:,.0f}" if speed >= 10 else f"{speed:.1f}",
            _rounded_time(left),
        )

    def _work(self, start: int, count: int) -> float:
        return work(start, count, self.attention_doubles_at)


def _rounded_time(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    if seconds < 100 * 60:
        return f"{round(seconds / 60)} min"
    return f"{seconds / 3600:.1f} h"
