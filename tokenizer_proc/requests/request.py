"""An open request, as the frontend sees one of any kind.

A request is made of parts: the choices that it generates, or the inputs that it pools. To the scheduler, each part is
a request of its own. A kind of request says how a call becomes parts, and how their progress becomes replies.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

from vsgl.protocol.calls import Reply
from vsgl.protocol.codec import PackedIds
from vsgl.protocol.images import Image
from vsgl.protocol.messages import ModelInfo, Progress, Submit
from vsgl.protocol.outputs import RequestMetrics
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.jobs import Jobs


class Caller(NamedTuple):
    """Where a call's replies go."""

    client: bytes  # ZMQ's name for the client's connection.
    call_id: bytes


@dataclass
class Prompt:
    """Parts that share a prompt share this object, so that its tokens are counted once."""

    ids: PackedIds
    cached_tokens: int | None = None  # It is set when the first of those parts starts to run.
    images: tuple[Image, ...] = ()


class Part(ABC):
    def __init__(self, request: "Request", prompt: Prompt) -> None:
        self.request = request
        self.prompt = prompt
        self.last_token_time: float | None = None

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether the scheduler has nothing more to do for it."""

    @abstractmethod
    def to_submit(self, submit_id: int, max_chunk: int | None) -> Submit:
        """What a scheduler needs to take this part up from where it is."""

    @abstractmethod
    def advance(self, progress: Progress) -> int:
        """Take in what a step did, for the request's next delta. Returns how many tokens that adds to the answer."""


class Request(ABC):
    def __init__(self, caller: Caller, name: str | bytes, timeout: float | None, width: int) -> None:
        self.caller = caller
        self.key = caller.client, name  # Names belong to a client, so two may use the same one.
        self.timeout = timeout
        self.width = width  # How much of the engine's capacity it holds.
        self.metrics = RequestMetrics(arrival_time=time.time())
        self.timer: asyncio.TimerHandle | None = None  # It fails the request at its deadline, if it has one.
        self.parts: Sequence[Part] = ()  # It has none until it has been prepared.
        self.pixel_bytes = 0  # Those of its parts' images together.
        self.closed = False

    @abstractmethod
    def lane(self, jobs: Jobs, call_bytes: int) -> Executor | None:
        """The threads on which to prepare it, or None if that is quick enough for the event loop."""

    @abstractmethod
    def prepare(self, inputs: InputProcessor, model: ModelInfo) -> Sequence[Part]:
        """Check and tokenize the call, and make its parts. This changes nothing, so it may run on another thread."""

    @abstractmethod
    def take_parts(self, room: int) -> Sequence[Part]:
        """The parts to submit now. This may change its `width`, within the `room` that other requests leave."""

    @abstractmethod
    def take_delta(self) -> Reply | None:
        """What has not been sent yet, if there is anything to send."""

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether all of its parts are."""

    @abstractmethod
    def abort(self) -> None:
        """Make the next delta the last, and have it say that the request was aborted."""

    @abstractmethod
    def describe_ending(self) -> str:
        """For the log, a word or two on how it finished."""

    @abstractmethod
    def describe_size(self) -> list[str]:
        """For the log, how much a prepared request has read and written."""


def describe_prompts(prompts: Sequence[Prompt]) -> str:
    tokens = sum(len(prompt.ids) for prompt in prompts)
    cached = sum(prompt.cached_tokens or 0 for prompt in prompts)
    return f"{tokens:,} prompt tokens ({cached:,} cached)"
