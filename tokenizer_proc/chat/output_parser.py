"""From the text of a chat's output to typed events: thoughts, text, tool calls and the finish.

Calls between tags are read in either format, whichever the template asks for, since models mix them up.
"""

from dataclasses import replace
from typing import Literal

from vsgl.protocol.calls import Chat
from vsgl.protocol.outputs import ChatEvent, Finish, FinishReason, Text, Thought
from vsgl.tokenizer_proc.chat import tool_calls_mistral as mistral
from vsgl.tokenizer_proc.chat.functions import callable_functions
from vsgl.tokenizer_proc.chat.reasoning import END_THINK, THINK, ReasoningParser
from vsgl.tokenizer_proc.chat.streaming import EVERYTHING, SPACES, EventWriter, Reading, TextStream
from vsgl.tokenizer_proc.chat.tool_calls_hermes import CALL, END_CALL, read_json_calls
from vsgl.tokenizer_proc.chat.tool_calls_llama import read_bare_calls
from vsgl.tokenizer_proc.chat.tool_calls_xml import FUNCTION, read_xml_call

ToolFormat = Literal["hermes", "xml", "llama", "mistral", "mistral_list"]

# The parsers need these in the text, even where they are special tokens.
TAGS = (THINK, END_THINK, CALL, END_CALL, mistral.CALLS, mistral.CALL_ID, mistral.ARGUMENTS)
# The thought's parser reads all the whitespace that it holds each time it runs. So once it holds much, new text gathers
# until it is this share of that. The total time is then linear, and the events are the same.
MIN_NEW_SHARE = 1 / 128


def call_openings(tool_format: ToolFormat) -> tuple[str, ...]:
    """The tags that may open a call. The first is the format's own, and Qwen3-Coder often leaves that out."""
    return (mistral.CALLS,) if tool_format in ("mistral", "mistral_list") else (CALL, FUNCTION)


class OutputParser:
    """Parses one choice. The thought is split off first, and tool calls are looked for in the rest."""

    def __init__(self, chat: Chat, prompt: str, has_json_schema: bool, tool_format: ToolFormat = "hermes") -> None:
        functions = callable_functions(chat)
        if has_json_schema:  # The grammar then allows only listed calls, so any other object is the answer.
            functions = replace(functions, allows_unlisted=False)
        self.functions = functions
        self.openings = call_openings(tool_format)
        self.reasoning = ReasoningParser(prompt)
        self.unread = ""
        self.thought = TextStream()
        self.answer = TextStream()
        self.thought_writer = EventWriter(functions, chat.parallel_tool_calls, Thought)
        self.writer = EventWriter(functions, chat.parallel_tool_calls)
        bare_calls = tool_format == "llama"
        self.readers = [self._read_thought(), self._read_answer(has_json_schema, bare_calls)] if functions else []

    def push(self, text: str, finish_reason: FinishReason | None) -> list[ChatEvent]:
        last = finish_reason is not None
        self.unread += text
        if not last and len(self.unread) < MIN_NEW_SHARE * len(self.reasoning.held):
            return []
        thought, answer = self.reasoning.push(self.unread, last)
        self.unread = ""
        if self.functions:
            events = self._find_calls(thought, answer, finish_reason)
        else:
            events = [event for event in (Thought(thought), Text(answer)) if event.text]
        if finish_reason == "stop" and self.writer.has_whole_call:
            events.append(Finish("tool_calls"))
        elif finish_reason:
            events.append(Finish(finish_reason))
        return events

    def _find_calls(self, thought: str, answer: str, finish_reason: FinishReason | None) -> list[ChatEvent]:
        last = finish_reason is not None
        stopped = finish_reason == "stop"
        is_closed = self.reasoning.state == "answer"
        self.thought.extend(thought, ended=last or is_closed, stopped=stopped and not is_closed)
        self.answer.extend(answer, ended=last, stopped=stopped)
        for reader in self.readers:
            next(reader, None)
        return self.thought_writer.take_events() + self.writer.take_events()

    def _read_thought(self) -> Reading[None]:
        """Calls in a thought are only drafts, unless the model stops right after them and never closes the thought."""
        stream = self.thought
        while (yield from stream.pour_until(self.openings, self.thought_writer.text)):
            mark = stream.mark()
            draft = EventWriter(self.functions, self.writer.parallel)
            is_call = True
            while is_call and (yield from stream.peek(*self.openings)):
                is_call = yield from _read_block(stream, draft)
                yield from stream.read(SPACES)
            if is_call and draft.has_whole_call and (yield from stream.at_end()) and stream.stopped:
                self.writer = draft
                return
            self.thought_writer.text(stream.since(mark))
        self.thought_writer.finish()

    def _read_answer(self, has_json_schema: bool, bare_calls: bool) -> Reading[None]:
        stream = self.answer
        writer = self.writer
        if bare_calls:
            yield from read_bare_calls(stream, writer)
        if has_json_schema and (bare_calls or not (yield from stream.peek(*self.openings))):
            yield from stream.pour(EVERYTHING, writer.text)  # A tag in a JSON answer is part of a string.
        while (yield from stream.pour_until(self.openings, writer.text)):
            mark = stream.mark()
            if not (yield from _read_block(stream, writer)):
                writer.text(stream.since(mark))
        writer.finish()


def _read_block(stream: TextStream, writer: EventWriter) -> Reading[bool]:
    """Read from an opening tag on, and return whether there was a call. If not, nothing has been written."""
    if (yield from stream.peek(mistral.CALLS)):
        return (yield from mistral.read_calls(stream, writer))
    yield from stream.take(CALL)
    yield from stream.read(SPACES)
    is_xml = yield from stream.peek(FUNCTION)
    if not (yield from (read_xml_call if is_xml else read_json_calls)(stream, writer)):
        return False
    yield from stream.read(SPACES)
    yield from stream.take(END_CALL)
    return True
