"""An answer as a list of blocks, each a thought, a text or a tool call. Responses and Messages both have this form.

`BlockAnswer` groups a chat's events into blocks. A `BlockEncoder` supplies one API's shapes for them.
"""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol, assert_never

from vsgl.api.generation import Deltas
from vsgl.api.http.bodies import GenerationBody, json_pieces, sse_event
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import EngineError, GenerationError
from vsgl.protocol.outputs import CallArguments, CallStart, ChatEvent, Finish, Text, Thought
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject


@dataclass
class Block:
    index: int
    kind: Literal["thought", "text", "call"]
    name: str = ""  # This and the next are a call's.
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)  # For a call, they are the JSON of its arguments.
    cut_off: bool = False  # Whether the answer reached its token limit in this block.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Turn:
    """The model's answer so far."""

    model: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    blocks: list[Block] = field(default_factory=list)
    finish: Finish | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    thought_tokens: int = 0


class BlockEncoder(Protocol):
    """Each method after `whole` gives the events of a stream for one moment of the turn."""

    chat: Chat
    params: SamplingParams

    @property
    def body(self) -> GenerationBody:
        """The request's fields, apart from `chat` and `params`."""

    def whole(self, turn: Turn) -> JsonObject:
        """The answer as one object."""

    def turn_started(self, turn: Turn) -> list[JsonObject]:
        """The engine has accepted the request."""

    def block_started(self, turn: Turn, block: Block) -> list[JsonObject]:
        """The block is still empty."""

    def block_grew(self, turn: Turn, block: Block, text: str) -> list[JsonObject]:
        """`text` has been added to the block."""

    def block_ended(self, turn: Turn, block: Block) -> list[JsonObject]:
        """The block is whole, or has been cut off. This raises an `EngineError` if the API has no shape for it."""

    def turn_ended(self, turn: Turn, error: EngineError | None) -> list[JsonObject]:
        """The last block has ended, or the request has failed."""

    def keep_alive(self, turn: Turn) -> list[JsonObject]:
        """The stream has been silent for some seconds."""


class BlockAnswer:
    opens_at_once = True
    is_large = False  # It has one choice and no logprobs.

    def __init__(self, encoder: BlockEncoder, model: str) -> None:
        self.encoder = encoder
        self.body = encoder.body
        self.params = encoder.params
        self.prompts = [encoder.chat]
        self.turn = Turn(model)
        self.has_begun = False
        self.unsent: list[JsonObject] = []

    def add(self, deltas: Deltas) -> None:
        turn = self.turn
        for _, delta in deltas:
            turn.cached_tokens = delta.cached_tokens
            if not self.has_begun:
                self.has_begun = True
                turn.prompt_tokens = len(delta.prompt_token_ids)
                self.unsent += self.encoder.turn_started(turn)
            for piece in delta.outputs:
                turn.output_tokens += len(piece.token_ids)
                for event in piece.events:
                    self._add_event(event)
        if not self.body.stream:
            self.unsent = []

    def whole(self) -> Iterator[str]:
        return json_pieces(self.encoder.whole(self.turn), is_large=False)

    def chunks(self) -> Iterator[str]:
        events = self.unsent
        self.unsent = []
        yield _written(events)

    def keep_alive(self) -> str:
        return _written(self.encoder.keep_alive(self.turn))

    def ending(self, error: EngineError | None) -> str:
        return _written(self.unsent + self.encoder.turn_ended(self.turn, error))

    def _add_event(self, event: ChatEvent) -> None:
        turn = self.turn
        match event:
            case Thought(text) | Text(text):
                if not turn.blocks or turn.blocks[-1].kind != event.kind:
                    self._start_block(Block(len(turn.blocks), event.kind))
                if event.kind == "thought":
                    turn.thought_tokens = turn.output_tokens
                self._grow_block(text)
            case CallStart(_, name, call_id):
                self._start_block(Block(len(turn.blocks), "call", name, call_id))
            case CallArguments(_, text):
                self._grow_block(text)
            case Finish():
                turn.finish = event
                if not turn.blocks:  # Clients read the first block without looking whether there is one.
                    self._start_block(Block(0, "text"))
                turn.blocks[-1].cut_off = event.reason == "length"
                self.unsent += self.encoder.block_ended(turn, turn.blocks[-1])
            case unknown:
                assert_never(unknown)

    def _start_block(self, block: Block) -> None:
        if self.turn.blocks:
            self.unsent += self.encoder.block_ended(self.turn, self.turn.blocks[-1])
        self.turn.blocks.append(block)
        self.unsent += self.encoder.block_started(self.turn, block)

    def _grow_block(self, text: str) -> None:
        block = self.turn.blocks[-1]
        block.pieces.append(text)
        self.unsent += self.encoder.block_grew(self.turn, block, text)


def arguments_object(name: str, text: str, finish: Finish | None) -> JsonObject | None:
    """A call's arguments, or None if a limit or a stop string has cut them off. Only the last call has a `finish`.

    Some APIs have no shape for arguments that are not an object, and other arguments would be another call. So they are
    an error, after which clients ask again.
    """
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text)
        json.dumps(arguments, allow_nan=False)
        if isinstance(arguments, dict):
            return arguments
    if finish and (finish.reason == "length" or finish.stop_string):
        return None
    raise GenerationError(
        f"the model called {name:.80} with arguments that are not a JSON object; try again: {text:.500}"
    )


def _written(events: list[JsonObject]) -> str:
    return "".join(f"event: {event['type']}\n{sse_event(event)}" for event in events)
