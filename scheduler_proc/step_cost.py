"""What more tokens add to the time of a decode step, learned from the steps that run.

A step of few tokens is bound by reading the weights, so one more costs almost nothing. A step of many is bound by
arithmetic, so one more costs as much as any other. The ridge point of that roofline is the number of tokens at which
the two take equally long. It is high for 16-bit weights on many cores, and low for 4-bit weights or an MoE.

Costs here have no unit, since only their ratios are used.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from vsgl.protocol.messages import Row, Step, StepResult

RIDGE_POINTS = np.geomspace(0.5, 64, 43)  # The estimate moves toward the one that best predicted recent steps.
# Without evidence, the ridge point is 6. Evidence fades, so an engine that has stopped drafting tries again later.
PRIOR_ERRORS = 0.05 * np.abs(np.log(RIDGE_POINTS / 6))
PRIOR_DRAFT_SHARE = 0.1
FADE = 0.98  # With each step, the errors on earlier steps count this much less.
LARGEST_ERROR = 0.3  # A step that is slower by chance than this says nothing more.
# Steps of one size teach nothing. So while the recent comparisons are fewer than this, the estimate is moved by these
# numbers of points in turn. That changes the drafts only where two choices are about equally good.
ENOUGH_COMPARISONS = 10
PROBES = (0, 4, 0, -3)
# The drafter's share moves this far toward each measurement, and toward the prior in a step that has none.
LEARNING_RATE = 0.25
FORGETTING_RATE = 0.005


@dataclass(frozen=True)
class Timing:
    requests: int
    tokens: int
    seconds: float


class StepCost:
    def __init__(self) -> None:
        self.errors = np.zeros_like(RIDGE_POINTS)
        self.estimate = int(PRIOR_ERRORS.argmin())  # An index into `RIDGE_POINTS`.
        self.draft_share = PRIOR_DRAFT_SHARE  # A pass of the drafter costs this share of a plain step.
        self.comparisons = 0.0
        self.probes = itertools.cycle(PROBES)
        self.probe = 0
        self.last: Timing | None = None
        self.sizes_seen: set[int] = set()

    def of(self, requests: int, drafts: int = 0, draft_passes: int = 0) -> float:
        """The cost of a step that decodes so many requests, and verifies so many drafts in all."""
        ridge_point = RIDGE_POINTS[max(0, min(self.estimate + self.probe, len(RIDGE_POINTS) - 1))]
        plain = math.hypot(ridge_point, requests)
        return math.hypot(ridge_point, requests + drafts) + draft_passes * self.draft_share * plain

    def record(self, step: Step, rows: list[Row], result: StepResult) -> None:
        """Learn from a step's time. `rows` are those of its rows that the workers ran."""
        last = self.last
        self.last = None
        seconds = result.seconds - result.draft_seconds
        if not rows or any(row.kind in ("prefill", "pool", "encode") for row in rows):
            return
        now = Timing(len(rows), sum(len(row.tokens) for row in rows), seconds)
        if now.tokens not in self.sizes_seen:  # The first step of each size is slow, since the kernels plan it.
            self.sizes_seen.add(now.tokens)
            return
        self.last = now

        # Only neighbouring steps are compared. They have the same contexts, and the same load on the machine.
        self.errors *= FADE
        self.comparisons *= FADE
        self.probe = 0
        if last and last.requests == now.requests and last.tokens != now.tokens:
            predicted = np.hypot(RIDGE_POINTS, now.tokens) / np.hypot(RIDGE_POINTS, last.tokens)
            self.errors += np.abs(np.log(predicted * last.seconds / now.seconds)).clip(max=LARGEST_ERROR)
            self.comparisons += 1
        # The estimate moves by one point at a time, so one step that is slow by chance cannot stop the drafting.
        self.estimate += int(np.sign((self.errors + PRIOR_ERRORS).argmin() - self.estimate))

        # A step in which the draft model has more than two tokens to catch up on says little about one pass.
        if step.draft_passes and all(row.sample and len(row.tokens) <= 2 for row in step.draft_rows):
            plain_seconds = seconds * self.of(now.requests) / self.of(now.tokens)
            measured = result.draft_seconds / step.draft_passes / plain_seconds
            # One pass that is slow by chance must not stop the drafting, so a measurement can at most double the share.
            self.draft_share += LEARNING_RATE * (min(measured, 5 * self.draft_share) - self.draft_share)
        else:
            self.draft_share += FORGETTING_RATE * (PRIOR_DRAFT_SHARE - self.draft_share)
        if self.comparisons < ENOUGH_COMPARISONS:
            self.probe = next(self.probes)
