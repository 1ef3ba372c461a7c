"""What the scheduler tells the web page: its latest steps and its cache, as counts and never as tokens."""

from dataclasses import dataclass, field

from vsgl.protocol.status import RowKind

SNAPSHOT_STEPS = 60  # How many of the latest steps a snapshot holds.
RECORD_SECONDS = 3.0  # Steps are recorded for this long after the page has asked.


@dataclass(frozen=True)
class RowSummary:
    id: int
    kind: RowKind
    tokens: int
    accepted: int  # How many of a verify row's drafts were right.


@dataclass(frozen=True)
class StepSummary:
    time: float
    seconds: float
    rows: list[RowSummary]
    restarts: int = 0  # How many restarts came before it. The tokenizer process fills this in.


@dataclass(frozen=True)
class Branch:
    """A run of pages in the radix tree that has no fork in it, and the same readers throughout."""

    start: int  # The position of its first token.
    tokens: int
    readers: int  # How many running requests read it.
    states: list[int]  # The positions in it that have a snapshot of the recurrent state.


@dataclass(frozen=True)
class Prefill:
    """How far a running request's prefill has come. If it was resumed, `tokens` counts its output too."""

    prompt_tokens: int
    computed: int
    tokens: int


@dataclass(frozen=True)
class PageCounts:
    used: int  # Running requests own or read these.
    cached: int  # These are in the radix tree, and no request reads them.
    free: int


@dataclass(frozen=True)
class Snapshot:
    steps: list[StepSummary] = field(default_factory=list)
    tree: list[Branch] = field(default_factory=list)  # In depth-first order.
    prefills: list[Prefill] = field(default_factory=list)
    pages: PageCounts | None = None
