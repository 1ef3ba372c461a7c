"""The messages between a client and the tokenizer process.

Each travels as two frames: a call id of the client's choosing, then the message. Replies repeat the call id.
"""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Discriminator, Field, StrictInt, Tag

from vsgl.protocol.chat import Chat
from vsgl.protocol.errors import Failure
from vsgl.protocol.outputs import RequestOutput
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.status import EngineStats, HealthStatus
from vsgl.protocol.views import SchedulerView

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_ID_LENGTH = 256


def _kind(prompt: object) -> str:
    return "[ids]" if isinstance(prompt, list) else "[chat]" if isinstance(prompt, dict) else "[text]"


# One arm, and its first fault: a million bad ids must not become a million errors.
WirePrompt = Annotated[
    Annotated[list[StrictInt], Field(fail_fast=True), Tag("[ids]")]
    | Annotated[str, Tag("[text]")]
    | Annotated[Chat, Tag("[chat]")],
    Discriminator(_kind),
]


@dataclass(frozen=True)
class Generate:
    """Answered by `RequestOutput` deltas up to one that is finished, or up to a `Failure`."""

    request_id: Annotated[str, Field(max_length=MAX_ID_LENGTH)]
    prompt: WirePrompt
    params: SamplingParams = field(default_factory=SamplingParams)
    timeout: Annotated[float, Field(gt=0)] | None = None


@dataclass(frozen=True)
class Tokenize:
    """Answered by `Tokenized`. Token ids are turned into text."""

    prompt: WirePrompt
    add_special_tokens: bool = True


@dataclass(frozen=True)
class AbortRequest:
    request_id: str


@dataclass(frozen=True)
class Cancel:
    """Aborts the request that was made under the same call id, whose last delta is the only answer."""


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
    after: float = 0  # The time of the last step that the caller has.


@dataclass(frozen=True)
class Watched:
    health: HealthStatus
    stats: EngineStats
    view: SchedulerView


@dataclass(frozen=True)
class Tokenized:
    text: str
    token_ids: list[int]
    context_length: int


@dataclass(frozen=True)
class MetricsText:
    text: str


@dataclass(frozen=True)
class Done:
    pass


Call = Generate | Tokenize | AbortRequest | Cancel | FlushCache | GetHealth | GetStats | GetMetrics | Watch
Reply = RequestOutput | Tokenized | HealthStatus | EngineStats | MetricsText | Watched | Done | Failure


def is_final(reply: Reply) -> bool:
    return not isinstance(reply, RequestOutput) or reply.finished
