"""Tool calls in Mistral's two formats: the tags, the streaming parser and the grammar.

    [TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
    [TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}

The first is a list of objects, which are read as those of the Hermes format are. Newer models write the second, once
for each call, and may leave the id out. vsgl gives each call an id of its own.
"""

import re

from vsgl.tokenizer_proc.chat import tool_calls_hermes
from vsgl.tokenizer_proc.chat.streaming import SPACES, EventWriter, Reading, TextStream
from vsgl.tokenizer_proc.grammars import lark

CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGUMENTS = "[ARGS]"
WORD = re.compile(r"[^\s\[\]{}]*")
ID = "/[a-zA-Z0-9]{9}/"
ID_MEMBER = '/, "id": "[a-zA-Z0-9]{9}"/'


def read_calls(stream: TextStream, writer: EventWriter) -> Reading[bool]:
    """Read from `CALLS` on, and return whether there was a call. If not, nothing has been written."""
    yield from stream.take(CALLS)
    yield from stream.read(SPACES)
    name = yield from stream.read(WORD)
    if not name:
        return (yield from tool_calls_hermes.read_json_calls(stream, writer))
    if (yield from stream.take(CALL_ID)):
        yield from stream.read(WORD)
    yield from stream.take(ARGUMENTS)
    if not writer.functions.find(name) or not (yield from stream.take("{")):
        return False
    yield from tool_calls_hermes.pour_call(stream, writer, name, "{")
    return True


def list_grammar(members: list[str], parallel: bool) -> str:
    """What follows `CALLS` in the first format, given each function's `tool_calls_hermes.members_grammar`."""
    call = f'({" | ".join(members)}) ({ID_MEMBER})? "}}"'
    return f'/ ?\\[/ {call} (", " {call})* "]"' if parallel else f'/ ?\\[/ {call} "]"'


def named_grammar(name: str, arguments: str, tag_ids: dict[str, int]) -> str:
    """What follows `CALLS` in the second format, given the grammars of the name and of the arguments."""
    return f"{name} ({lark.tag(CALL_ID, tag_ids)} {ID})? {lark.tag(ARGUMENTS, tag_ids)} {arguments}"
