"""What the scheduler shows of itself while somebody watches. It is counts of tokens, and never the tokens."""

from dataclasses import dataclass, field
from typing import Literal

STEPS_SHOWN = 60


@dataclass(frozen=True)
class StepView:
    time: float
    seconds: float
    rows: list[tuple[int, Literal["prefill", "decode", "denoise"], int]]  # (request, kind, tokens)


@dataclass(frozen=True)
class BranchView:
    """A run of pages in the radix tree that has no fork in it."""

    depth: int  # How many branches are above it. They come in depth-first order.
    tokens: int
    readers: int  # Running requests.


@dataclass(frozen=True)
class SchedulerView:
    steps: list[StepView] = field(default_factory=list)
    tree: list[BranchView] = field(default_factory=list)
