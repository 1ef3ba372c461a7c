"""The public messages, between a client and the tokenizer process.

Each travels as two frames: a call id of the client's choosing, then the message. Replies repeat the call id.
The names of these classes are on the wire, so they cannot change.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, StrictInt, Tag

from vsgl.protocol.errors import Failure
from vsgl.protocol.outputs import RequestOutput
from vsgl.protocol.params import MAX_SALT_CHARACTERS, SamplingParams
from vsgl.protocol.snapshot import Snapshot
from vsgl.protocol.status import EngineStats, HealthStatus
from vsgl.protocol.validation import JsonObject, JsonObjects

MAX_ID_LENGTH = 256
MAX_INPUTS = 2048  # The most inputs or documents in one call. OpenAI has the same limit.


@dataclass(frozen=True)
class Chat:
    """A conversation as a prompt. Its fields have OpenAI's shapes."""

    messages: JsonObjects
    template_kwargs: JsonObject = field(default_factory=dict)
    tools: JsonObjects = field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    fallback_kwargs: JsonObject = field(default_factory=dict)  # An API's own defaults, which the server's come before.

    @property
    def must_call(self) -> bool:
        match self.tool_choice:
            case "none" | "auto" | {"allowed_tools": {"mode": "auto"}}:
                return False
        return True


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """A gap in a file as a prompt. The answer is the text that belongs between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    # The model sees these other files too, or parts of them.
    files: Annotated[list[SourceFile], Field(max_length=MAX_INPUTS, fail_fast=True)] = field(default_factory=list)
    truncate: bool = False  # If set, a prompt that is too long loses its first files, and then its far ends.
    # These end the answer with the reason "length": a later line that starts with fewer blanks than `min_indent`, and
    # the end of any line once `line_seconds` have passed since the first token.
    min_indent: Annotated[int, Field(ge=0)] = 0
    line_seconds: Annotated[float, Field(gt=0)] | None = None


def left_out(kind: str, reads: str = "text") -> str:
    """What stands for an image or a file in a chat's history. Agents send that again, so a 400 would end their work."""
    return f"[The {kind} here was left out, since this model reads only {reads}.]"


def _prompt_kind(prompt: object) -> str:
    if isinstance(prompt, list):
        return "[ids]"
    if isinstance(prompt, dict):
        return "[infill]" if "prefix" in prompt else "[chat]"
    return "[text]"


# A prompt is validated as one kind alone, and only up to its first fault. Otherwise a million bad ids would become
# a million errors.
WireIds = Annotated[list[StrictInt], Field(fail_fast=True), Tag("[ids]")]
WireText = Annotated[str, Tag("[text]")]
WireChat = Annotated[Chat, Tag("[chat]")]
WireInfill = Annotated[Infill, Tag("[infill]")]
WirePrompt = Annotated[WireIds | WireText | WireChat | WireInfill, Discriminator(_prompt_kind)]
Positive = Annotated[int, Field(ge=1)]
Salt = Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)]
WireInput = Annotated[WireIds | WireText, Discriminator(lambda one: "[ids]" if isinstance(one, list) else "[text]")]


@dataclass(frozen=True)
class Generate:
    """The replies are `RequestOutput` deltas, up to one that is finished or up to a `Failure`."""

    request_id: Annotated[str, Field(max_length=MAX_ID_LENGTH)]
    prompt: WirePrompt
    params: SamplingParams = field(default_factory=SamplingParams)
    timeout: Annotated[float, Field(gt=0)] | None = None
    announce: bool = False  # If set, a first delta with the prompt and no outputs says that the request was accepted.


@dataclass(frozen=True, kw_only=True)
class ManyInputs:
    """What `Embed` and `Rerank` have in common. An input that is too long is refused, unless these say to cut it."""

    first_index: int = 0  # An error counts the inputs from this, for a client that has split a longer list.
    truncate: bool = False  # If set, an input is cut to fit the context.
    truncate_to: Positive | None = None  # An input is cut to this many tokens.
    truncation_side: Literal["left", "right"] | None = None  # The end that it loses. The default is the tokenizer's.


@dataclass(frozen=True)
class Embed(ManyInputs):
    """The replies are a `Pooled` for each input, in any order, up to one that is finished or up to a `Failure`."""

    input: Annotated[list[WireInput], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]
    dimensions: Positive | None = None
    timeout: Annotated[float, Field(gt=0)] | None = None
    cache_salt: Salt | None = None
    normalize: bool | None = None  # Whether an embedding is scaled to a length of 1. The default is the checkpoint's.
    lora: str | None = None  # As in `SamplingParams`.


@dataclass(frozen=True)
class Rerank(ManyInputs):
    """The replies are as for `Embed`, and each holds one document's score."""

    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]
    instruction: str | None = None
    timeout: Annotated[float, Field(gt=0)] | None = None
    cache_salt: Salt | None = None
    document_tokens: Positive | None = None  # Each document is first cut to this many.
    lora: str | None = None


@dataclass(frozen=True)
class Pooled:
    index: int  # Its input's place in the call.
    values: bytes  # The embedding, or the one score, in little-endian fp32.
    prompt_tokens: int
    cached_tokens: int
    finished: bool  # Whether it is the call's last.


@dataclass(frozen=True)
class Tokenize:
    """The reply is `Tokenized`. A prompt of token ids is detokenized."""

    prompt: WirePrompt
    add_special_tokens: bool = True


@dataclass(frozen=True)
class AbortRequest:
    request_id: str


@dataclass(frozen=True)
class Cancel:
    """Aborts the request that was made under the same call id. The only reply is that request's last."""


@dataclass(frozen=True)
class FlushCache:
    pass


@dataclass(frozen=True)
class GetHealth:
    pass


@dataclass(frozen=True)
class GetStats:
    pass


@dataclass(frozen=True)
class GetMetrics:
    pass


@dataclass(frozen=True)
class Watch:
    """Asks for what the web page draws. The reply is `Watched`."""

    after: float = 0  # The time of the last step that the caller already has.


@dataclass(frozen=True)
class Watched:
    health: HealthStatus
    stats: EngineStats
    view: Snapshot


@dataclass(frozen=True)
class Tokenized:
    text: str
    token_ids: list[int]
    context_length: int  # The most tokens that a request may have: the context, or the KV pool if that is smaller.


@dataclass(frozen=True)
class MetricsText:
    text: str


@dataclass(frozen=True)
class Done:
    pass


Work = Generate | Embed | Rerank  # These calls open a request.
Call = Work | Tokenize | AbortRequest | Cancel | FlushCache | GetHealth | GetStats | GetMetrics | Watch
Reply = RequestOutput | Pooled | Tokenized | HealthStatus | EngineStats | MetricsText | Watched | Done | Failure


def is_final(reply: Reply) -> bool:
    """Whether this is the last reply that its call gets."""
    return not isinstance(reply, RequestOutput | Pooled) or reply.finished
