"""What the formats share whose structure is in special tokens, such as `<|channel|>`.

A model can also spell such a marker in ordinary tokens, as when it edits a chat template, and that is only text. So the
parser gets each real marker as a mark: a lone surrogate, which no token decodes to. A mark is one character, so no stop
string and no cut of the stream can fall inside it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.outputs import ChatEvent, Finish, FinishReason
from vsgl.tokenizer_proc.chat.functions import Function, callable_functions
from vsgl.tokenizer_proc.chat.streaming import FIRST_MARK, MARKS, EventWriter, Reading, TextStream

PLAIN = re.compile(f"[^{MARKS}]*")
NAME = re.compile(rf"[^\s{{{MARKS}]*")
TEXT_RULE = "TEXT: /(?s:.+)/"  # A pattern matches no special token, so this ends at the next marker.


def marks_for(*spellings: str) -> dict[str, str]:
    """Each spelling, by its mark."""
    return {chr(FIRST_MARK + index): spelling for index, spelling in enumerate(spellings)}


def spelled(text: str, marks: Mapping[str, str]) -> str:
    for mark, spelling in marks.items():
        text = text.replace(mark, spelling)
    return text


def check_name(function: Function) -> str:
    """A name stands bare in these formats, so the parser would read another where it has a space or a brace."""
    if not NAME.fullmatch(function.name):
        raise InvalidRequestError(
            f"this model cannot write the tool's name {function.name!a:.80}; leave out spaces and braces"
        )
    return function.name


class MarkerParser(ABC):
    """Parses one choice. A second one finds the answer's text for the stop strings, with `split`."""

    def __init__(self, chat: Chat, prompt: str) -> None:
        self.stream = TextStream()
        self.writer = EventWriter(callable_functions(chat), chat.parallel_tool_calls)
        self.answer_spans: list[tuple[int, int]] = []  # Where in the stream the latest piece's answer lies.
        self.reader = self.read(prompt)

    @abstractmethod
    def read(self, prompt: str) -> Reading[None]:
        """Read all of the stream, and write its events."""

    def push(self, text: str, finish_reason: FinishReason | None) -> list[ChatEvent]:
        self.answer_spans.clear()
        self.stream.extend(text, ended=finish_reason is not None, stopped=finish_reason == "stop")
        next(self.reader, None)
        if finish_reason is None:
            return self.writer.take_events()
        self.writer.finish()
        has_called = finish_reason == "stop" and self.writer.has_whole_call
        return [*self.writer.take_events(), Finish("tool_calls" if has_called else finish_reason)]

    def split(self, piece: str, last: bool) -> list[tuple[str, bool]]:
        offset = self.stream.mark()
        self.push(piece, "stop" if last else None)
        text = self.stream.since(offset)
        parts = []
        done = 0
        for start, end in self.answer_spans:
            parts += [(text[done : start - offset], False), (text[start - offset : end - offset], True)]
            done = end - offset
        return [*parts, (text[done:], False)]

    def answer(self, piece: str) -> None:
        """Write what has just been read as the answer's text."""
        if piece:
            self.answer_spans.append((self.stream.mark() - len(piece), self.stream.mark()))
            self.writer.text(piece)
