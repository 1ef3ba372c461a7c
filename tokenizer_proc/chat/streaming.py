"""What the parsers of tool calls read from and write to.

A parser is a generator. It reads its `TextStream` from left to right as if all the text were there, and yields whenever
it has to wait for more. It cannot see where the stream was cut, so its result never depends on that. It cannot go back
either, so it takes linear time.
"""

import io
import re
from collections.abc import Callable, Generator
from itertools import groupby
from typing import TypeVar, assert_never

from vsgl.protocol.outputs import CallArguments, CallStart, ChatEvent, Finish, Text, Thought
from vsgl.tokenizer_proc.chat.functions import Functions

Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # `yield from` runs one of these, and gives its result.
Sink = Callable[[str], None]

FIRST_MARK = 0xD800
MARKS = "\ud800-\udfff"  # For a class of characters. These stand for special tokens, as `markers` explains.
EVERYTHING = re.compile(r".*", re.DOTALL)
SPACES = re.compile(r"\s*")
UP_TO_A_BRACKET = re.compile(r"[^<\[]*")


class TextStream:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False  # No more text will come.
        self.stopped = False  # The text ended because the model stopped, and not because a limit cut it off.
        self.past = io.StringIO(newline="")  # What has been read, since some of it may prove to be no call after all.

    def extend(self, piece: str, ended: bool, stopped: bool) -> None:
        self.text = self.text[self.position :] + piece
        self.position = 0
        self.ended = ended
        self.stopped = stopped

    def mark(self) -> int:
        return self.past.tell()

    def since(self, mark: int) -> str:
        """The text that has been read since `mark` gave this number."""
        self.past.seek(mark)
        return self.past.read()

    def peek(self, *options: str) -> Reading[str]:
        """The first of the options that comes next, or "" if none does."""
        for option in options:
            while (ahead := self.text[self.position : self.position + len(option)]) != option:
                if self.ended or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Reading[str]:
        """This is `peek`, but it moves past what it finds."""
        option = yield from self.peek(*options)
        return self._advance(len(option))

    def at_end(self) -> Reading[bool]:
        while self.position == len(self.text) and not self.ended:
            yield
        return self.position == len(self.text)

    def pour(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on a run of characters as it comes. The pattern is one class of characters, with a star."""
        while not (yield from self.at_end()):
            match = run.match(self.text, self.position)
            assert match
            sink(self._advance(len(match[0])))
            if self.position < len(self.text):
                return

    def read(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pour(run, pieces.append)
        return "".join(pieces)

    def pour_until(self, tags: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass on the text in front of the next of the tags. Returns that tag, or "" at the end of the text."""
        while True:
            yield from self.pour(UP_TO_A_BRACKET, sink)
            tag = yield from self.peek(*tags)
            if tag or not (bracket := (yield from self.take("<", "["))):
                return tag
            sink(bracket)

    def _advance(self, length: int) -> str:
        piece = self.text[self.position : self.position + length]
        self.position += length
        self.past.write(piece)
        return piece


class EventWriter:
    """Collects events. It holds whitespace back, since that is only layout if a call follows."""

    def __init__(self, functions: Functions, parallel: bool, kind: type[Text] | type[Thought] = Text) -> None:
        """Unless `parallel`, calls after the first are dropped. Plain text becomes events of the given `kind`."""
        self.functions = functions
        self.parallel = parallel
        self.kind = kind
        self.events: list[ChatEvent] = []
        self.spaces: list[str] = []
        self.calls = 0
        self.is_cut_off = False  # The text ended in the middle of a call's arguments.

    @property
    def has_whole_call(self) -> bool:
        return self.calls > 0 and not self.is_cut_off

    def text(self, piece: str) -> None:
        if words := piece.rstrip():
            self.events.append(self.kind("".join([*self.spaces, words])))
            self.spaces.clear()
        self.spaces.append(piece[len(words) :])

    def thought(self, piece: str) -> None:
        if piece:
            self.events.append(Thought(piece))

    def start_call(self, name: str) -> None:
        self.spaces.clear()
        self.calls += 1
        if self.parallel or self.calls == 1:
            self.events.append(CallStart(self.calls - 1, name))

    def arguments(self, piece: str) -> None:
        if piece and (self.parallel or self.calls == 1):
            self.events.append(CallArguments(self.calls - 1, piece))

    def finish(self) -> None:
        if not self.calls and (spaces := "".join(self.spaces)):
            self.events.append(self.kind(spaces))

    def take_events(self) -> list[ChatEvent]:
        """The new events, with neighbouring pieces of one text joined."""
        joined: list[ChatEvent] = []
        for _, group in groupby(self.events, type):
            events = list(group)
            text = "".join(getattr(event, "text", "") for event in events)
            match events[0]:
                case CallArguments(index):
                    joined.append(CallArguments(index, text))
                case Text() | Thought() as first:
                    joined.append(type(first)(text))
                case CallStart() | Finish():
                    joined += events
                case unknown:
                    assert_never(unknown)
        self.events = []
        return joined
