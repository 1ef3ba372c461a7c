"""Tool calls in the Hermes format, which Qwen2.5 and Qwen3 use: the tags, the streaming parser and the grammar.

    <tool_call>
    {"name": "get_weather", "arguments": {"city": "Oslo"}}
    </tool_call>

A call that opens like this one, with its name and then its arguments, is streamed as it comes, and its arguments keep
the model's spelling. Any other object is read when it is complete. Models also put several calls in one block, with
commas between them or as a JSON list.
"""

import json
import re
from typing import Any

from vsgl.tokenizer_proc import lark
from vsgl.tokenizer_proc.chat.functions import Function, to_json
from vsgl.tokenizer_proc.chat.streaming import SPACES, EventWriter, Reading, Sink, TextStream

CALL = "<tool_call>"
END_CALL = "</tool_call>"
STREAMABLE_OPENING = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
BETWEEN_CALLS = re.compile(r"[\s,;]*")
OUTSIDE_STRINGS = re.compile(r'[^"{}<]*')
INSIDE_A_STRING = re.compile(r'[^"\\\n]*')


def read_json_calls(stream: TextStream, writer: EventWriter, tagged: bool = True) -> Reading[bool]:
    """Read a run of JSON objects, and return whether any was a call. If none was, nothing has been written."""
    calls_before = writer.calls
    others = []
    is_list = yield from stream.take("[")
    yield from stream.read(SPACES)
    while (yield from stream.peek("{")):
        others.append((yield from _read_object(stream, writer, tagged)))
        yield from stream.read(BETWEEN_CALLS)
        while (yield from stream.take("}")):  # Models often close one brace too many.
            yield from stream.read(BETWEEN_CALLS)
    if is_list:
        yield from stream.take("]")
    if writer.calls == calls_before:
        return False
    writer.text("\n".join(filter(None, others)))
    return True


def _read_object(stream: TextStream, writer: EventWriter, tagged: bool) -> Reading[str]:
    """Write the object as a call, or else return its text."""
    pieces: list[str] = []
    depth = yield from _pour_json(stream, pieces.append, 0, until=(0, 2))
    opening = STREAMABLE_OPENING.fullmatch("".join(pieces))
    if opening and opening[1] in writer.functions:
        writer.start_call(opening[1])
        writer.arguments("{")
        if (yield from _pour_json(stream, writer.arguments, 2, until=(1,))) is None:
            writer.is_cut_off = yield from stream.at_end()
        yield from stream.read(BETWEEN_CALLS)
        if (yield from stream.peek('"')):  # More keys follow, such as an id.
            yield from _pour_json(stream, pieces.append, 1, until=(0,))
        return ""
    if depth:
        yield from _pour_json(stream, pieces.append, depth, until=(0,))
    text = "".join(pieces)
    call = _parse_call(text, tagged)
    if not call or call[0] not in writer.functions:
        return text
    writer.start_call(call[0])
    writer.arguments(call[1])
    return ""


def _pour_json(stream: TextStream, sink: Sink, depth: int, until: tuple[int, ...]) -> Reading[int | None]:
    """Pass JSON on up to a brace that leads to one of the given depths. Returns that, or None if it breaks off."""
    while True:
        yield from stream.pour(OUTSIDE_STRINGS, sink)
        mark = yield from stream.take('"', "{", "}")
        sink(mark)
        if mark in ("{", "}"):
            depth += 1 if mark == "{" else -1
            if depth in until:
                return depth
        elif not mark or not (yield from _pour_string(stream, sink)):
            return None


def _pour_string(stream: TextStream, sink: Sink) -> Reading[bool]:
    """Pass on the rest of a string, and return whether it was closed."""
    while True:
        yield from stream.pour(INSIDE_A_STRING, sink)
        # A JSON string holds no raw newline. If the closing tag follows one, the model has left out a quote.
        if (yield from stream.peek(f"\n{END_CALL}")):
            return False
        mark = yield from stream.take('"', '\\"', "\\\\", "\\", "\n")
        sink(mark)
        if mark in ('"', ""):
            return bool(mark)


def _parse_call(text: str, tagged: bool) -> tuple[str, str] | None:
    """The function's name and its arguments as JSON text, if the object is a call."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(call.get("function"), dict):  # This is OpenAI's shape of a call.
        call = call["function"]
    # Without tags, an object such as {"name": "search", "age": 3} is an answer, even if a tool has that name.
    is_data = not tagged and not call.keys() <= {"type", "id", "name", "arguments", "parameters"}
    if is_data or not isinstance(call.get("name"), str):
        return None
    return call["name"], json_text(call.get("arguments") or call.get("parameters") or {})


def json_text(arguments: Any) -> str:
    """Arguments that are text already keep their spelling."""
    return arguments.encode(errors="backslashreplace").decode() if isinstance(arguments, str) else to_json(arguments)


def call_grammar(function: Function, key: str = "arguments") -> str:
    opening = lark.literal(f'{{"name": {to_json(function.name)}, "{key}": ')
    return f'{opening} {function.arguments_grammar()} "}}"'


def blocks_grammar(calls: list[str], parallel: bool, tag_ids: dict[str, int]) -> str:
    """The grammar of any one of the calls between the tags, or with `parallel` of one or more."""
    block = rf'{lark.tag(CALL, tag_ids)} "\n" ({" | ".join(calls)}) "\n" {lark.tag(END_CALL, tag_ids)}'
    return rf'{block} ("\n" {block})*' if parallel else block
