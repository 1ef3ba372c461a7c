"""Tool calls in the Hermes format, which Qwen2.5 and Qwen3 use: the tags, the streaming parser and the grammar.

    <tool_call>
    {"name": "get_weather", "arguments": {"city": "Oslo"}}
    </tool_call>

A call that opens like this one, with its name and then its arguments, is streamed as it comes. Its arguments keep the
model's spelling, except that a raw newline or tab in a string is escaped. Any other object is read when it is complete.
Models also put several calls in one block, with commas between them or as a JSON list.
"""

import json
import re
from typing import Any

from vsgl.tokenizer_proc.chat.functions import Function, Functions, to_json
from vsgl.tokenizer_proc.chat.streaming import MARKS, SPACES, EventWriter, Reading, Sink, TextStream
from vsgl.tokenizer_proc.grammars import lark
from vsgl.tokenizer_proc.grammars.schemas import ANY_OBJECT

CALL = "<tool_call>"
END_CALL = "</tool_call>"
STREAMABLE_OPENING = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
BETWEEN_CALLS = re.compile(r"[\s,;]*")
OUTSIDE_STRINGS = re.compile(f'[^"{{}}<{MARKS}]*')
INSIDE_A_STRING = re.compile(rf'[^"\\\n{MARKS}]*')
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
CALL_KEYS = {"type", "id", "name", "arguments", "parameters"}
CONTROL_CHARACTERS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}

# The same as `members_grammar`, for a call with any arguments and any name that the terminal `FREE_NAME` allows.
FREE_ARGUMENTS = lark.json_schema("arguments", ANY_OBJECT)
FREE_MEMBERS = f"FREE_OPENING {FREE_ARGUMENTS}"
FREE_RULE = r'FREE_OPENING: "{\"name\": \"" FREE_NAME "\", \"arguments\": "'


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
    mark = stream.mark()
    pieces: list[str] = []
    depth = yield from _pour_json(stream, pieces.append, 0, until=(0, 2))
    opening = STREAMABLE_OPENING.fullmatch("".join(pieces))
    if opening and writer.functions.find(opening[1]):
        pieces.append(spaces := (yield from stream.read(SPACES)))
        # A model that explains the format writes something like {"name": "NAME", "arguments": {...}}.
        if opening[1] in writer.functions.listed or (yield from stream.peek('"', "}")):
            yield from pour_call(stream, writer, opening[1], "{" + spaces)
            yield from stream.read(BETWEEN_CALLS)
            if (yield from stream.peek('"')):  # More keys follow, such as an id.
                yield from _pour_json(stream, pieces.append, 1, until=(0,))
            return ""
    if depth:
        yield from _pour_json(stream, pieces.append, depth, until=(0,))
    call = _parse_call("".join(pieces), writer.functions, tagged)
    if not call:
        return stream.since(mark)
    writer.start_call(call[0])
    writer.arguments(call[1])
    return ""


def pour_call(stream: TextStream, writer: EventWriter, name: str, begun: str) -> Reading[bool]:
    """Write a call whose arguments have `begun` with their brace, pass on the rest, and return whether they closed."""
    writer.start_call(name)
    writer.arguments(begun)
    if (yield from _pour_json(stream, writer.arguments, 1, until=(0,))) is None:
        writer.is_cut_off = yield from stream.at_end()
        return False
    return True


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
        elif not mark or not (yield from pour_string(stream, sink)):
            return None


def pour_string(stream: TextStream, sink: Sink) -> Reading[bool]:
    """Pass on the rest of a string, and return whether it was closed."""
    while True:
        yield from stream.pour(INSIDE_A_STRING, lambda piece: sink(piece.translate(CONTROL_CHARACTERS)))
        # If the closing tag follows a raw newline, the model has left out a quote.
        if (yield from stream.peek(f"\n{END_CALL}")):
            return False
        mark = yield from stream.take('"', '\\"', "\\\\", "\\", "\n")
        if mark == "\\" and (yield from stream.peek("\n", "\r", "\t")):  # The backslash escapes nothing, so it is text.
            sink(mark)
        sink(mark.translate(CONTROL_CHARACTERS))
        if mark in ('"', ""):
            return bool(mark)


def _parse_call(text: str, functions: Functions, tagged: bool) -> tuple[str, str] | None:
    """The function's name and its arguments as JSON text, if the object is a call."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(call.get("function"), dict):  # This is OpenAI's shape of a call.
        call = call["function"]
    # Without tags, an object such as {"name": "search", "age": 3} is an answer, even if a tool has that name.
    is_data = not tagged and not call.keys() <= CALL_KEYS
    if is_data or not isinstance(name := call.get("name"), str) or not functions.find(name):
        return None
    if not tagged and name not in functions.listed and not call.keys() & {"arguments", "parameters"}:
        return None
    # Some models write the arguments beside the name.
    beside = {key: value for key, value in call.items() if key not in CALL_KEYS}
    arguments = call.get("arguments") or call.get("parameters") or beside
    return name, json_text(escape_raw_controls(arguments) if isinstance(arguments, str) else arguments)


def escape_raw_controls(text: str) -> str:
    """JSON text with the raw newlines and tabs in its strings escaped."""
    return STRING.sub(lambda string: string[0].translate(CONTROL_CHARACTERS), text)


def json_text(arguments: Any) -> str:
    """Arguments that are text already keep their spelling."""
    return arguments.encode(errors="backslashreplace").decode() if isinstance(arguments, str) else to_json(arguments)


def members_grammar(function: Function, key: str = "arguments") -> str:
    """The grammar of a call's object, without its closing brace."""
    opening = lark.literal(f'{{"name": {to_json(function.name)}, "{key}": ')
    return f"{opening} {function.arguments_grammar()}"
