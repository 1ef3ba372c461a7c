"""The messages that carry a request between the engine's own processes.

    tokenizer process --Submit--> scheduler --Step--> workers
    tokenizer process <--TokenBatch-- scheduler <--StepResult-- worker 0

Behind the tokenizer process a request is one choice or one input to pool, made of token ids and known by an integer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Discriminator, SkipValidation

from vsgl.protocol.counts import Counts
from vsgl.protocol.disk import DiskOrders, DiskReport
from vsgl.protocol.errors import Failure
from vsgl.protocol.images import Encoding, Image
from vsgl.protocol.outputs import FinishReason
from vsgl.protocol.snapshot import Snapshot
from vsgl.protocol.status import HeadKind, ModelTask, RowKind

PAGE_SIZE = 16  # How many tokens have their KV in one page.
WINDOW_CHUNK = 2560  # With a sliding window, a row has at most this many tokens, since each needs a place in that pool.
# In a row, this stands for a token that only the workers know: the one that the step before is still choosing, or a
# draft that the drafter has yet to make.
PLACEHOLDER = -1
# sentence-transformers' names for the ways of making one vector of an input's hidden states.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
LAST_TOKEN: tuple[PoolingMode, ...] = ("lasttoken",)

# From the tokenizer process to the scheduler


@dataclass(frozen=True)
class Sampling:
    """The `SamplingParams` that decide each token of one choice, with every default filled in."""

    max_tokens: int
    tokenizer_size: int  # A model may have spare logits past the tokenizer's last token. They are never chosen.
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
    repeat_last_n: int = -1  # The repetition penalty counts this many of the last tokens, or with -1 all of them.


@dataclass(frozen=True)
class Grammar:
    lark: str
    eos_ids: tuple[int, ...]  # These are allowed only once the output is complete.


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int  # After this many tokens of a thought, the `closing` is forced.
    closing: tuple[int, ...]
    is_open: bool  # Whether the prompt has opened the thought. Otherwise the output may.
    tags: tuple[str, ...]  # What opens a thought, and then all that may close it.


@dataclass(frozen=True)
class Generation:
    """The task of an autoregressive model: to write one token after another."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    turn_ends: tuple[int, ...] = ()  # Where the prompt's first turn and its last one end, if the cache asks.
    thinking_budget: ThinkingBudget | None = None
    kind: Literal["generate"] = "generate"


@dataclass(frozen=True)
class Denoising:
    """The task of a diffusion model: to fill in masks, a block at a time."""

    mask_id: int
    full_attention: bool  # If false, a token sees only to the end of its block.
    origin: int  # The position from which blocks are counted.
    block_length: int
    steps_per_block: int
    threshold: float  # Every candidate with this confidence is kept, even beyond a pass's quota.
    prefix_cache: bool = False
    kind: Literal["denoise"] = "denoise"

    def block_at(self, position: int) -> range:
        start = position - (position - self.origin) % self.block_length
        return range(start, start + self.block_length)


@dataclass(frozen=True)
class Pooling:
    """The task of turning a whole prompt into an embedding, or with `labels` into a score."""

    dimensions: int | None = None  # An embedding is cut to this many.
    labels: tuple[int, ...] = ()  # Where the logits of "yes" and of "no" are.
    shared_tokens: int = 0  # For a hybrid model, how many leading tokens all of the request's inputs have in common.
    modes: tuple[PoolingMode, ...] = LAST_TOKEN  # Each gives a vector, and those are joined.
    normalizes: bool = True  # Whether an embedding is scaled to a length of 1.
    full_attention: bool = False  # In an encoder, each token attends to the whole input.
    second_text: int | None = None  # In a pair for an encoder, the tokens from this position on have the second type.
    kind: Literal["pool"] = "pool"


# Each kind of task has one class in the scheduler (`REQUEST_TYPES`) and one in the worker (`TASK_TYPES`).
TaskSpec = Annotated[Generation | Denoising | Pooling, Discriminator("kind")]


@dataclass(frozen=True)
class Submit:
    """All that is needed to start a request, or to resume it after preemption or a crash."""

    id: int
    prompt: SkipValidation[Sequence[int]]  # This is a `PackedIds`, since each of many choices may carry a long one.
    sampling: Sampling
    task: TaskSpec = Generation()
    max_chunk: int | None = None  # The most tokens in one of its prefill rows.
    salt: str = ""  # Requests with different salts share no pages.
    images: tuple[Image, ...] = ()  # In the order in which the prompt has them.
    adapter: str = ""  # The digest of its LoRA adapter, if it has one. Requests with different ones share no pages.
    # The last three say how far a resumed request had come.
    output: list[int] = field(default_factory=list)
    prompt_logprobs_done: int = 0
    denoise_passes: int = 0


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class Flush:
    """Asks the scheduler to empty the radix cache."""

    clears_disk: bool = False


@dataclass(frozen=True)
class SnapshotRequest:
    """Asks for a `Snapshot` in the next `TokenBatch`."""


ToScheduler = Submit | Abort | Flush | SnapshotRequest

# From the scheduler to the workers, and back


@dataclass  # It is not frozen, since that would triple the cost of making one.
class Row:
    """Some new tokens of one request.

    By its kind, they are a chunk of its prompt, the one token to decode, that token and some drafts to verify, a
    denoising pass, or the last chunk of a prompt that is pooled. A row that encodes an image has no tokens.
    """

    id: int
    kind: RowKind
    start: int  # The position of the first token. The KV of all earlier positions is in the pages.
    tokens: list[int]
    pages: list[int]  # The request's block table: position p has its KV in pages[p // PAGE_SIZE].
    sample: bool  # Whether the worker chooses tokens after this row. It does not in the middle of a prompt.
    block_length: int = 1  # A token attends to the end of its block of this many positions, so 1 is causal.
    # For a hybrid model, the slot of the recurrent state at some positions. The row starts from the one at `start`,
    # or at position 0 from zeros, and writes the others. A slot that is there twice is updated in place.
    states: dict[int, int] = field(default_factory=dict)
    # The block table of the layers that have a sliding window. In place of the pages that have left the window, it
    # repeats the first that has not. Without this, those layers use `pages` too.
    window_pages: list[int] = field(default_factory=list)
    # In a layered prefill, the same row comes in several steps, and each takes it through some of the layers. With an
    # `end_layer` it pauses before that layer: the workers keep its activations, and it has no result yet.
    first_layer: int = 0
    end_layer: int | None = None
    encoding: Encoding | None = None
    adapter: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def drafts(self) -> int:
        return len(self.tokens) - 1 if self.kind == "verify" else 0

    @property
    def is_layered(self) -> bool:
        return bool(self.first_layer or self.end_layer)

    def depth(self, layers: int) -> float:
        """The share of its tokens' work that this step does, in a model of so many layers.

        The last layer counts for nothing, since it only stores the K and V of most of a prompt.
        """
        return ((self.end_layer or layers - 1) - self.first_layer) / (layers - 1) if self.is_layered else 1.0


@dataclass(frozen=True)
class Step:
    rows: list[Row] = field(default_factory=list)
    joined: list[Submit] = field(default_factory=list)  # The requests that start or resume in this step.
    left: list[int] = field(default_factory=list)  # The requests that workers forget before the step.
    # By the name of their `CacheSpec`, the free pages and slots whose memory goes back to the system first.
    release: dict[str, list[int]] = field(default_factory=dict)
    # The draft model runs these first. After a row that samples, it makes the drafts for that request's verify row.
    draft_rows: list[Row] = field(default_factory=list)
    disk: DiskOrders | None = None
    dropped_images: list[str] = field(default_factory=list)  # The digests of those whose embeddings are freed first.

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.left or self.release or self.disk or self.dropped_images)

    @property
    def is_planned_ahead(self) -> bool:
        return bool(self.rows) and self.rows[0].tokens == [PLACEHOLDER]

    @property
    def draft_passes(self) -> int:
        """How many passes of the drafter make the step's drafts."""
        return max((row.tokens.count(PLACEHOLDER) for row in self.rows if row.kind == "verify"), default=0)

    def rows_in(self, result: "StepResult") -> list[Row]:
        """The rows that ran. Workers may leave some out of a step that was planned ahead."""
        ran = {progress.id for progress in result.progress}
        return [row for row in self.rows if row.id in ran]


@dataclass(frozen=True)
class TokenLogprobs:
    """A token's logprob, and the likeliest (token, logprob) pairs at its position."""

    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Progress:
    """What a step did for one request. The worker gives the tokens, and the scheduler adds whether they end it."""

    id: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    error: Failure | None = None
    finish_reason: FinishReason | None = None
    # After a denoising pass the worker gives the whole block, masks included, and the scheduler derives `tokens`.
    block: list[int] | None = None
    denoise_passes: int = 0  # How many the request has had so far.
    deferred: bool = False  # The request's grammar was not ready, so the row chose no token.
    pooled: bytes = b""  # An embedding, or a score, in little-endian fp32.


@dataclass(frozen=True)
class ExpertCounts:
    """How many tokens each expert ran over all layers, and how many were dropped for lack of capacity."""

    load: list[int] = field(default_factory=list)
    dropped: int = 0


@dataclass(frozen=True)
class StepResult:
    """The workers' answer to a `Step`. Only rank 0 sends one."""

    progress: list[Progress]  # It has one entry for each row that ran.
    experts: ExpertCounts = ExpertCounts()
    out_of_memory: bool = False  # If so, there is no progress, and the step's requests must join again.
    seconds: float = field(default=0.0, compare=False)  # How long the worker took.
    draft_seconds: float = field(default=0.0, compare=False)  # How much of that went to making drafts.
    disk: DiskReport | None = None


@dataclass(frozen=True)
class DiffusionInfo:
    """What the tokenizer process must know of a diffusion model to make a `Denoising` task."""

    mask_id: int
    full_attention: bool
    block_length: int  # The default for requests that give none.
    stop_ids: list[int]  # These end a turn, as EOS does.


CacheOwner = Literal["model", "drafter"]
# Pages of KV for full attention, pages of KV for a sliding window, or slots of recurrent state.
CacheKind = Literal["attention", "window", "state"]


def pages_in_window(window: int) -> int:
    """How many earlier pages the first token of a page sees."""
    return math.ceil((window - 1) / PAGE_SIZE)


def cache_name(owner: CacheOwner, kind: CacheKind) -> str:
    return f"{owner} {kind}"


@dataclass(frozen=True)
class CacheSpec:
    """One pool of memory in the workers. The scheduler has a `CacheGroup` for each."""

    kind: CacheKind
    size: int
    owner: CacheOwner = "model"
    window: int = 0  # How many positions a token sees, its own included.

    @property
    def name(self) -> str:
        return cache_name(self.owner, self.kind)


@dataclass(frozen=True)
class Layering:
    """What the scheduler must know of a model to spread a chunk's layers over several steps."""

    layers: int = 1
    efficient_chunk: int = 1  # With fewer tokens, too few rows share the cost of reading and unpacking each weight.


@dataclass(frozen=True)
class ModelInfo:
    """A worker's first message, which says what it has loaded."""

    device: str
    backend: str
    threads: int  # The compute threads of one rank.
    vocab_size: int
    context_length: int
    caches: tuple[CacheSpec, ...]  # The served model's attention comes first.
    experts: int = 0
    diffusion: DiffusionInfo | None = None
    attention_doubles_at: float = 2048  # At this position, attention costs a token as much as all its GEMMs do.
    max_drafts: int = 0  # The most that one row may have.
    adapters: dict[str, str] = field(default_factory=dict)  # The digest of each LoRA adapter, by its name.
    has_mtp: bool = False  # Whether the model's own head makes drafts.
    embedding_size: int = 0
    head: HeadKind = "vocabulary"
    task: ModelTask = "generate"
    layering: Layering = Layering()

    @property
    def pages(self) -> int:
        return self.caches[0].size

    @property
    def longest_request(self) -> int:
        """The most tokens that both the context and the KV pool hold."""
        return min(self.context_length, self.pages * PAGE_SIZE)

    def cache_size(self, kind: CacheKind, owner: CacheOwner = "model") -> int:
        """This is 0 if the model has no layer of that kind."""
        return sum(spec.size for spec in self.caches if (spec.kind, spec.owner) == (kind, owner))


FromWorker = ModelInfo | StepResult

# From the scheduler to the tokenizer process


@dataclass(frozen=True)
class Admission:
    """A request has left the queue and started to run."""

    id: int
    cached_tokens: int
    time: float


@dataclass(frozen=True)
class SchedulerLoad:
    running: int = 0
    pages_total: int = 0
    pages_free: int = 0
    pages_cached: int = 0
    disk_writes_pending: int = 0


@dataclass
class TokenBatch:
    """All that has happened in the scheduler since the last `TokenBatch`."""

    load: SchedulerLoad = SchedulerLoad()
    admissions: list[Admission] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    flushes: int = 0  # How many `Flush` messages have been carried out.
    flushes_failed: bool = False  # If so, those have only emptied the memory, since the disk does not answer.
    snapshot: Snapshot | None = None
