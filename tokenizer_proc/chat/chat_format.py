"""The interface of a chat format: all that depends on how a model marks its thought, its answer and its calls.

In every method, `prompt` is the end of the prompt, after its last special token or boundary. That says where the output
starts, such as inside a thought.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from vsgl.protocol.calls import Chat
from vsgl.protocol.messages import ThinkingBudget
from vsgl.protocol.outputs import ChatEvent, FinishReason
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.grammars import lark

Encode = Callable[[str], list[int]]
Render = Callable[[list[JsonObject], JsonObject], str]  # It runs the template on messages, with these variables.


@dataclass(frozen=True)
class Constraint:
    """What an output may be, whatever the format. A thought may come first."""

    answer: str | None  # The grammar of the answer's text, if that is not free.
    calls: Chat | None  # The chat whose `tool_choice` is enforced. It is None if the answer is all that is allowed.
    is_chat: bool


class Parser(Protocol):
    def push(self, text: str, finish_reason: FinishReason | None) -> list[ChatEvent]:
        """The events that more text adds. They add up to the same wherever the text is cut."""


class AnswerFinder(Protocol):
    def split(self, piece: str, last: bool) -> list[tuple[str, bool]]:
        """The streamed text in parts, unchanged, each with whether stop strings apply to it."""


class ChatFormat(Protocol):
    @property
    def tags(self) -> Sequence[str]:
        """The tokens that the parser must see, even where they are special."""

    @property
    def marks(self) -> Mapping[str, str]:
        """Those that it sees as one character each, by that character. See `markers`."""

    @property
    def boundaries(self) -> Sequence[str]:
        """The tokens that begin or end a turn. A client can spell neither these nor the marks."""

    @property
    def stops(self) -> Sequence[str]:
        """The tokens that end the model's turn, whether or not the checkpoint lists them."""

    def render(self, messages: list[JsonObject], options: JsonObject, run: Render) -> str:
        """The prompt. Messages and variables have OpenAI's shapes, and the template may want others."""

    def outer_turn_ends(self, ids: list[int], encode: Encode) -> tuple[int, ...]:
        """Where a prompt's instructions and its last turn end. It is empty if the tokens that stop a turn tell that."""

    def parser(self, chat: Chat, prompt: str, has_json_schema: bool) -> Parser:
        """A parser for one choice."""

    def answer_finder(self, chat: Chat, prompt: str) -> AnswerFinder:
        """A finder for one choice."""

    def grammar(self, constraint: Constraint, prompt: str, tag_ids: dict[str, int]) -> lark.Piece:
        """The grammar of the whole output."""

    def thinking_budget(self, tokens: int, prompt: str, may_call: bool, encode: Encode) -> ThinkingBudget:
        """The thought is closed as a template writes it, so that the next turn is a cache hit."""
