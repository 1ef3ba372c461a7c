"""The messages between the engine's own processes.

Behind the tokenizer process a request is one choice, made of token ids, and is known by an integer.
"""

import os
from dataclasses import dataclass, field

from vsgl.protocol.calls import Failure
from vsgl.protocol.outputs import FinishReason
from vsgl.protocol.status import EngineState, ProcessInfo
from vsgl.protocol.views import SchedulerView

# Tokenizer process to scheduler


@dataclass(frozen=True)
class Grammar:
    lark: str
    eos_ids: tuple[int, ...]  # Allowed only once the output is complete.


@dataclass(frozen=True)
class Denoising:
    """How a diffusion model fills in one request's masks, a block at a time."""

    mask_id: int
    full_attention: bool  # Otherwise a token sees to the end of its block.
    origin: int  # Where the first block starts.
    block_length: int
    steps_per_block: int
    threshold: float  # Every candidate this sure is kept, even beyond a pass's quota.
    prefix_cache: bool = False

    def block_at(self, position: int) -> range:
        start = position - (position - self.origin) % self.block_length
        return range(start, start + self.block_length)


@dataclass(frozen=True)
class Sampling:
    """`SamplingParams` for one choice, with every default filled in."""

    max_tokens: int
    vocab_size: int  # The tokenizer's. The model's spare rows past it are never chosen.
    stop_ids: list[int] = field(default_factory=list)
    min_tokens: int = 0
    seed: int = 0
    choice: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    denoising: Denoising | None = None


@dataclass(frozen=True)
class Submit:
    """All that is needed to start a request, or to go on with it from where it was."""

    id: int
    prompt: list[int]
    sampling: Sampling
    output: list[int] = field(default_factory=list)
    scored: int = 0  # How many prompt logprobs have been delivered.
    chunk: int | None = None  # The most tokens in one of its rows.
    passes: int = 0  # The denoising passes that its output took.


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class Flush:
    pass


@dataclass(frozen=True)
class Show:
    """Asks for a view in the next `TokenBatch`."""


ToScheduler = Submit | Abort | Flush | Show

# Scheduler to workers, and back


@dataclass  # Not frozen, which would triple the cost of making one.
class Row:
    """Some new tokens of one request."""

    id: int
    start: int  # The position of the first token. All KV before it is in the pages.
    tokens: list[int]
    pages: list[int]
    sample: bool  # Whether these tokens reach the request's end, so that the next can be chosen.
    block: int = 1  # A token sees to the end of its block of this many positions: 1 is causal.


@dataclass(frozen=True)
class Step:
    rows: list[Row]
    joined: list[Submit] = field(default_factory=list)  # Requests that start or resume in this step.
    left: list[int] = field(default_factory=list)  # Requests to forget first.
    release: list[int] = field(default_factory=list)  # Free pages whose memory to give back first.


@dataclass(frozen=True)
class Score:
    """A token's logprob, and the likeliest (token, logprob) pairs at its position."""

    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Progress:
    """What a step did for one request. The worker gives the tokens, and the scheduler says if they end it.

    After a denoising pass the worker gives the whole block, and the scheduler passes on what has no mask before it.
    """

    id: int
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    error: Failure | None = None
    finish_reason: FinishReason | None = None
    passes: int = 0  # Denoising passes so far.


@dataclass(frozen=True)
class ExpertUse:
    """Over all layers: the tokens that each expert ran, and those that experts had no room for."""

    load: list[int] = field(default_factory=list)
    dropped: int = 0


@dataclass(frozen=True)
class StepResult:
    """From rank 0 alone."""

    rows: list[Progress]
    experts: ExpertUse = ExpertUse()
    out_of_memory: bool = False  # Then there are no rows, and the step's requests must join again.


@dataclass(frozen=True)
class Diffusion:
    mask_id: int
    full_attention: bool
    block_length: int  # The usual one.
    stop_ids: list[int]  # Beside EOS.


@dataclass(frozen=True)
class ModelInfo:
    """What a worker has loaded. Its first message."""

    device: str
    backend: str
    threads: int  # Of this rank.
    vocab_rows: int
    context_length: int
    pages: int
    experts: int = 0
    token_seconds: float = 0.0  # What a step of one token took.
    diffusion: Diffusion | None = None


FromWorker = ModelInfo | StepResult

# Scheduler to tokenizer process


@dataclass(frozen=True)
class Admission:
    """A request has started to run."""

    id: int
    cached_tokens: int
    time: float


@dataclass(frozen=True)
class Load:
    """How full the scheduler is."""

    running: int = 0
    pages_total: int = 0
    pages_free: int = 0
    pages_cached: int = 0


@dataclass(frozen=True)
class TokenBatch:
    """All that has happened since the last one."""

    load: Load
    admissions: list[Admission] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    preemptions: int = 0
    flushes: int = 0
    experts: ExpertUse = ExpertUse()
    sampled: bool = False  # Whether the step chose any token.
    view: SchedulerView | None = None


# Launcher to tokenizer process


@dataclass
class Totals:
    """The tokenizer process keeps them, and the launcher keeps a copy for its successor."""

    requests_processed: int = 0
    requests_failed: int = 0
    requests_timeout: int = 0
    requests_aborted: int = 0
    tokens_generated: int = 0
    steps: int = 0  # That chose a token.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    total_latency_ms: float = 0.0
    preemptions: int = 0
    expert_load: list[int] = field(default_factory=list)
    expert_tokens_dropped: int = 0


@dataclass(frozen=True)
class Memory:
    low: bool = False
    resident_mb: int = 0
    peak_mb: int = 0
    gpu_used_mb: int = 0
    gpu_total_mb: int = 0


@dataclass(frozen=True)
class Status:
    """The launcher's view of the engine, sent whenever it changes."""

    state: EngineState
    start_time: float
    processes: list[ProcessInfo] = field(default_factory=list)
    model: ModelInfo | None = None  # From the first load on.
    scheduler: str | None = None  # Its address, while there is one to take requests.
    restarts: int = 0
    last_error: str | None = None
    memory: Memory = Memory()


ToTokenizer = TokenBatch | Status

# Any child to launcher


@dataclass(frozen=True)
class FromChild:
    pid: int = field(default_factory=os.getpid, kw_only=True)  # So that a dead child's last words can be ignored.


@dataclass(frozen=True)
class Alive(FromChild):
    """From a child's main loop, so that a hang stops it."""

    next_within: float
    gpu_used_bytes: int = 0
    gpu_total_bytes: int = 0


@dataclass(frozen=True)
class Loaded(FromChild):
    """From the scheduler, when every worker is ready."""

    model: ModelInfo


@dataclass(frozen=True)
class Report(FromChild):
    """From the tokenizer process."""

    state: EngineState  # The one that it now acts on.
    open_requests: int
    progress: int  # Grows whenever a request gets further, or is caught in a crash.
    totals: Totals


@dataclass(frozen=True)
class Failed(FromChild):
    message: str


ToLauncher = Alive | Loaded | Report | Failed

# Between launchers


@dataclass(frozen=True)
class NodeReport:
    """From another node, several times a second."""

    node: int
    identity: dict[str, str]
    epoch: str | None = None  # The core that it last started workers for.
    fault: str | None = None  # Why it has ended them.
    fatal: bool = False  # A worker raised an error, and did not just die.


@dataclass(frozen=True)
class NodeOrder:
    """Node 0's answer."""

    epoch: str | None = None  # The core to run workers for, if there is one.
    pages: int | None = None
    stop: bool = False
    refusal: str | None = None
