"""Tool calls in Llama 3's format, which is bare JSON: the streaming parser and the grammar.

    {"name": "get_weather", "parameters": {"city": "Oslo"}}

No tag marks a call. So JSON is a call only if it opens the answer and has no keys but a call's, and JSON that the model
quotes later in an answer is text. The objects are read as those of the Hermes format are.
"""

import re

from vsgl.tokenizer_proc.chat import tool_calls_hermes
from vsgl.tokenizer_proc.chat.functions import Function
from vsgl.tokenizer_proc.chat.streaming import SPACES, EventWriter, Reading, TextStream
from vsgl.tokenizer_proc.grammars.schemas import moved

PYTHON_TAG = "<|python_tag|>"  # Llama 3.1 may write this first. As a special token it never reaches the parser.


def read_bare_calls(stream: TextStream, writer: EventWriter) -> Reading[None]:
    """Read the calls that open an answer, if there are any."""
    yield from stream.read(SPACES)
    if (yield from stream.take(PYTHON_TAG)):
        yield from stream.read(SPACES)
    if not (yield from tool_calls_hermes.read_json_calls(stream, writer, tagged=False)):
        writer.text(stream.since(0))


def calls_grammar(functions: list[Function], beside_json: bool) -> str:
    """The grammar of one call, since Llama 3 makes only one in a turn.

    llguidance's lexer never backs out of a literal that it has begun. So `beside_json`, where the answer may be other
    JSON instead, the call is written as a schema too.
    """
    if not beside_json:
        return " | ".join(f'{tool_calls_hermes.members_grammar(one, "parameters")} "}}"' for one in functions)
    return " | ".join(map(_call_as_a_schema, functions))


def call_pattern(functions: list[Function], any_object: bool) -> str:
    """A regex for how an answer opens if it may be read as a call to one of the functions, or else as any call."""
    names = "|".join(re.escape(function.name) for function in functions)
    return r"\s*\{" if any_object else rf'\s*({re.escape(PYTHON_TAG)})?\s*[\[{{].*"name"\s*:\s*"({names})"'


def _call_as_a_schema(function: Function) -> str:
    parameters = {"const": {}} if function.takes_nothing else function.enforceable_schema
    properties = {"name": {"const": function.name}, "parameters": moved(parameters, "#/properties/parameters")}
    return function.grammar(
        {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    )
