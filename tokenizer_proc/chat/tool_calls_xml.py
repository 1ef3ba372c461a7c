"""Tool calls in the XML format of Qwen3-Coder and Qwen3.5: the tags, the streaming parser and the grammar.

    <tool_call>
    <function=get_weather>
    <parameter=city>
    Oslo
    </parameter>
    </function>
    </tool_call>

Values have no quotes and no escapes. So only the tool's schema can tell the string "1" from the number 1, and only
what follows a tag can tell whether it ends a value or belongs to it. The parser writes the arguments as JSON, and
streams each value that can only be a string.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from llguidance import regex_to_lark

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat import tool_calls_hermes
from vsgl.tokenizer_proc.chat.functions import Function, to_json
from vsgl.tokenizer_proc.chat.streaming import SPACES, EventWriter, Reading, Sink, TextStream
from vsgl.tokenizer_proc.chat.tool_calls_hermes import CALL, END_CALL
from vsgl.tokenizer_proc.grammars import lark
from vsgl.tokenizer_proc.grammars.schemas import COMBINATIONS, branches, moved

FUNCTION = "<function="
END_FUNCTION = "</function>"
PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"
NAME = re.compile(r"[^<>\n]*")
UP_TO_A_TAG = re.compile(r"[^<]*")
AROUND_A_NAME = "\"' "  # Some models quote a name, as real XML would.

TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
TYPE_NAMES |= {type(None): "null"}
PYTHON_NAMES = {kind.__name__: name for kind, name in TYPE_NAMES.items()}  # Some schemas say "str" for "string".
STRING_LIMITS = ("pattern", "minLength", "maxLength")
IMPLIED_TYPES = {"properties": "object", "items": "array"} | dict.fromkeys((*STRING_LIMITS, "format"), "string")
# The templates write earlier calls with Python's `True` and `None`, so the models write those too.
WORDS = {"true": True, "false": False, "null": None, "none": None}
MAX_PYTHON_LITERAL = 10_000
# Each parameter's grammar is compiled alone, with a copy of all that it may refer to. These two bound that work.
MAX_FORCED_PARAMETERS = 128
MAX_GROWTH = 20  # How many times as long as the grammar of the same call in JSON.

# A forced string is any text in which the parser would not see the value end.
ENDS_A_VALUE = (
    rf"(.*\n)?({END_PARAMETER}|{PARAMETER}|{END_CALL})",
    rf".*{END_PARAMETER}\s*({PARAMETER}|{END_FUNCTION}|{END_CALL})",
    rf".*{END_FUNCTION}\s*({CALL}|{END_CALL}|{FUNCTION})",
)
STRING = f"/(?s:.*)/ & ~/(?s:({regex_to_lark('|'.join(ENDS_A_VALUE))}).*)/"
AFTER_VALUE = f"\n{END_PARAMETER}\n"
STRING_RULE = f"XML_STRING: ({STRING}) {lark.literal(AFTER_VALUE)}"
# The same as `call_grammar`, for a call with any parameters and any name that the terminal `FREE_NAME` allows.
FREE_CALL = f"FREE_FUNCTION (FREE_PARAMETER XML_STRING)* {lark.literal(END_FUNCTION)}"
FREE_RULES = f'FREE_FUNCTION: FREE_NAME ">\\n"\nFREE_PARAMETER: {lark.literal(PARAMETER)} /[^<>\\n]+/ ">\\n"'


def read_xml_call(stream: TextStream, writer: EventWriter) -> Reading[bool]:
    """Read one call, from its function's tag on. If it proves to be none, nothing has been written."""
    yield from stream.take(FUNCTION)
    function = writer.functions.find((yield from _read_name(stream)))
    yield from stream.read(SPACES)
    if not function or not (yield from stream.peek(PARAMETER, END_FUNCTION, END_CALL)):
        return False
    writer.start_call(function.name)
    writer.arguments("{")
    schemas = _parameter_schemas(function.schema)
    unwritten = set(schemas)
    separator = ""
    key = (yield from _read_name(stream)) if (yield from stream.take(PARAMETER)) else None
    if key is None:
        yield from stream.take(END_FUNCTION)
    while key is not None:
        unwritten.discard(key)
        member = f"{separator}{to_json(key)}: "
        schema = schemas.get(key, function.schema.get("additionalProperties"))
        types = _types(schema, function.schema)
        is_required = isinstance(required := function.schema.get("required"), list) and key in required
        pieces: list[str] = []
        if types == {"string"}:
            writer.arguments(f'{member}"')
            key = yield from _pour_value(stream, writer, unwritten, lambda more: writer.arguments(to_json(more)[1:-1]))
        else:
            key = yield from _pour_value(stream, writer, unwritten, pieces.append)
        if writer.is_cut_off:
            return True
        text = "".join(pieces)
        if types == {"string"}:
            writer.arguments('"')
        elif text.strip() or not types or "string" in types:
            value = text if _is_listed(text, schema, function.schema) else _typed_value(text, types)
            writer.arguments(member + to_json(value))
        elif is_required:  # Where no string is allowed, a model writes an empty value to give none.
            writer.arguments(f"{member}null")
        else:
            continue
        separator = ", "
    writer.arguments("}")
    return True


def _read_name(stream: TextStream) -> Reading[str]:
    name = yield from stream.read(NAME)
    yield from stream.take(">")
    return name.strip(AROUND_A_NAME)


def _pour_value(stream: TextStream, writer: EventWriter, unwritten: set[str], sink: Sink) -> Reading[str | None]:
    """Pass on a value, and read the tags after it. Returns the next parameter's name, or None if the call is over."""
    on_its_own_lines = bool((yield from stream.take("\n")))
    value = _Value(sink)
    while True:
        yield from stream.pour(UP_TO_A_TAG, value.add)
        # Where the closing tag is missing, an opening one ends the value, if it stands where a real one would.
        is_in_place = value.at_line_start or not on_its_own_lines
        if is_in_place and (yield from stream.peek(END_CALL)):
            return None
        mark = stream.mark()
        tag = yield from stream.take(END_PARAMETER, END_FUNCTION, PARAMETER, "<")
        if tag == PARAMETER and is_in_place and (key := (yield from _read_name(stream))) in unwritten:
            return key
        if tag == END_FUNCTION:
            yield from stream.read(SPACES)
            if (yield from stream.peek(END_CALL, CALL, FUNCTION)) or (yield from stream.at_end()):
                return None
        if tag == END_PARAMETER:
            while (yield from stream.take(END_PARAMETER)):
                pass
            yield from stream.read(SPACES)
            if (yield from stream.take(PARAMETER)):
                return (yield from _read_name(stream))
            if (yield from stream.take(END_FUNCTION)) or (yield from stream.peek(END_CALL)):
                return None
        if (yield from stream.at_end()):
            writer.is_cut_off = not (tag == END_PARAMETER and stream.stopped)
            return None
        value.add(stream.since(mark))


class _Value:
    """Holds back a value's last newline, which is layout if a tag follows."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.held = ""
        self.at_line_start = True

    def add(self, piece: str) -> None:
        if piece:
            self.sink(self.held + piece.removesuffix("\n"))
            self.at_line_start = piece.endswith("\n")
            self.held = "\n" if self.at_line_start else ""


def _parameter_schemas(root: JsonObject) -> JsonObject:
    schemas: JsonObject = {}
    for branch in branches(root, root):
        if isinstance(properties := branch.get("properties"), dict):
            for key, schema in properties.items():
                schemas.setdefault(key, {"anyOf": []})["anyOf"].append(schema)
    return schemas


def _types(schema: Any, root: JsonObject) -> set[str]:
    """The JSON types that a schema allows, however it says so. The set is empty if it does not say."""
    return {name for branch in branches(schema, root) for name in _own_types(branch)}


def _own_types(schema: JsonObject) -> set[str]:
    types = {"null"} if schema.get("nullable") is True else set()
    match schema:
        case {"const": value}:
            return types | {TYPE_NAMES.get(type(value), "")}
        case {"enum": list(values)}:
            return types | {TYPE_NAMES.get(kind, "") for kind in set(map(type, values))}
        case {"type": declared}:
            names = declared[: len(TYPE_NAMES)] if isinstance(declared, list) else [declared]
            return types | {PYTHON_NAMES.get(name, name) for name in (str(name).lower() for name in names)}
    return types | {name for keyword, name in IMPLIED_TYPES.items() if keyword in schema}


def _is_listed(text: str, schema: Any, root: JsonObject) -> bool:
    """Whether the schema names this very string, as one with the choices "1" and 2 does."""
    listed = (branch.get("enum", [branch.get("const")]) for branch in branches(schema, root))
    return any(isinstance(choices, list) and text in choices for choices in listed)


def _typed_value(text: str, types: set[str]) -> Any:
    """What the text spells, unless that is of a type that the schema does not allow and the text itself would do."""
    value: Any = text
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        spelt = _parse_value(text.strip(), as_python_too=bool(types))
        value = json.loads(json.dumps(spelt, allow_nan=False))
    name = TYPE_NAMES[type(value)]
    is_allowed = name in types or (name == "integer" and "number" in types)
    # A model may mean the word "none", so only the two spellings of null count where a string is allowed too.
    is_a_word = name == "string" or (name == "null" and text.strip() not in ("null", "None"))
    return text if "string" in types and (is_a_word or not is_allowed) else value


def _parse_value(text: str, as_python_too: bool) -> Any:
    if as_python_too and text.lower() in WORDS:
        return WORDS[text.lower()]
    try:
        return json.loads(text, strict=False)  # A model writes a newline inside a string as it is.
    except ValueError:
        if not as_python_too or len(text) > MAX_PYTHON_LITERAL or not text.startswith(("[", "{")):
            raise
    with warnings.catch_warnings(action="ignore"):  # A warning of a bad escape would put the model's text in the log.
        return ast.literal_eval(text)


def call_grammar(function: Function) -> str | None:
    """The grammar of a call after `FUNCTION`, with its parameters in the schema's order. It refers to `STRING_RULE`.

    It is None if the schema cannot be enforced on this format.
    """
    as_json = tool_calls_hermes.members_grammar(function)
    root = {} if function.takes_nothing else function.enforceable_schema
    if not _fits_xml(function, root):
        return None
    pieces = [lark.literal(f"{function.name}>\n")]
    for key, schema in root.get("properties", {}).items():
        try:
            values = " | ".join(_value_grammars(schema, root, function))
        except InvalidRequestError:
            return None
        if len(values) + sum(map(len, pieces)) > MAX_GROWTH * len(as_json):
            return None
        opening = lark.literal(f"{PARAMETER}{key}>\n")
        pieces.append(f"({opening} ({values})){'' if key in root.get('required', []) else '?'}")
    return " ".join([*pieces, lark.literal(END_FUNCTION)])


def _fits_xml(function: Function, root: JsonObject) -> bool:
    """Whether the schema is a plain list of properties, and every name can stand in a tag."""
    properties = root.get("properties", {})
    if not all(NAME.fullmatch(name) and name == name.strip(AROUND_A_NAME) for name in (function.name, *properties)):
        return False
    has_rules_of_its_own = root.keys() & {"$ref", *COMBINATIONS, "const", "enum", "minProperties", "maxProperties"}
    lists_all = 0 < len(properties) <= MAX_FORCED_PARAMETERS and set(root.get("required", [])) <= properties.keys()
    return function.takes_nothing or (lists_all and not has_rules_of_its_own)


def _value_grammars(schema: Any, root: JsonObject, function: Function) -> list[str]:
    """The ways to write a parameter's value, each with its closing tag."""
    types = _types(schema, root)
    parts = list(branches(schema, root))
    options = [way for part in parts if "string" in _own_types(part) for way in _string_grammars(part, function.strict)]
    if not types or "XML_STRING" in options:  # Any other value can be spelt as this string too.
        return ["XML_STRING"]
    words = ["None", "null"] if "null" in types else []
    if "boolean" in types and not any(part.keys() & {"const", "enum"} for part in parts):
        words += ["True", "False"]
    options += [lark.literal(word + AFTER_VALUE) for word in words]
    if others := sorted(types - {"string", "null"}):
        alone = {"allOf": [moved(schema, "#/$defs/root"), {"type": others}]}
        definitions = {"$defs": {"root": moved(root, "#/$defs/root")}} if '"$ref"' in json.dumps(schema) else {}
        options.append(f"{function.grammar(alone | definitions)} {lark.literal(AFTER_VALUE)}")
    return options


def _string_grammars(schema: JsonObject, strict: bool) -> list[str]:
    if strict and schema.keys() & {"format", "$ref", *COMBINATIONS}:
        raise InvalidRequestError("llguidance enforces these keywords only on JSON")
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return [lark.literal(choice + AFTER_VALUE) for choice in choices if isinstance(choice, str)]
    if not schema.keys() & STRING_LIMITS:
        return ["XML_STRING"]
    # A schema's pattern may match anywhere in the string, unless it is anchored.
    pattern = schema.get("pattern", "")
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if is_anchored_at_end else "(?s:.*)"
    inner = (pattern[:-1] if is_anchored_at_end else pattern).removeprefix("^")
    length = f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    text = f"{STRING} & {length} & {lark.regex(f'{before}({inner}){after}')}"
    return [lark.validated("a string", lark.nested(f"start: TEXT\nTEXT: ({text}) {lark.literal(AFTER_VALUE)}"))]
