"""Tool calls in Gemma 4's format: the markers, the streaming parser and the grammar.

    <|tool_call>call:search{limit:3,words:[<|"|>a "quoted" word<|"|>]}<tool_call|>

The arguments are like JSON, but keys are bare, and a string stands between two `<|"|>` with no escapes. The parser
writes them as JSON while they stream. It reads JSON's own strings too, so a value whose schema this notation's grammar
cannot express is forced as JSON.
"""

import re
from typing import Any

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat import tool_calls_hermes as hermes
from vsgl.tokenizer_proc.chat.call_grammar import MAX_NOTATION_CHARACTERS
from vsgl.tokenizer_proc.chat.functions import Function, to_json
from vsgl.tokenizer_proc.chat.markers import NAME, PLAIN, check_name, marks_for, spelled
from vsgl.tokenizer_proc.chat.streaming import MARKS, SPACES, EventWriter, Reading, Sink, TextStream
from vsgl.tokenizer_proc.grammars import lark
from vsgl.tokenizer_proc.grammars.schemas import referred_to

SPELLINGS = marks_for("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
CHANNEL, END_CHANNEL, CALL, END_CALL, QUOTE = SPELLINGS

BETWEEN_ITEMS = re.compile(r"[\s,]*")
AFTER_ARGUMENTS = re.compile(r"[\s}]*")  # Models often close one brace too many.
BARE_KEY = re.compile(rf"[^:,{{}}\[\]{MARKS}]*")
BARE_VALUE = re.compile(rf"[^,{{}}\[\]{MARKS}]*")
REST_OF_CALL = re.compile(f"[^{CALL}{END_CALL}]*")
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# The template writes a null as Python does.
WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

MAX_FORCED_PARAMETERS = 128
PLAIN_KEY = r"[a-zA-Z0-9_$@][a-zA-Z0-9_$@.-]*"
ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$schema",
    "$comment",
    "$defs",
    "definitions",
}
TYPE_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
SCALARS = {
    "string": "string",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": f"/{NUMBER}/",
    "boolean": '("true" | "false")',
    "null": '("null" | "None")',
}
ANY_VALUE = (
    f'any: string | {SCALARS["number"]} | {SCALARS["boolean"]} | {SCALARS["null"]} | "[" (any ("," any)*)? "]"'
    ' | "{" (key any ("," key any)*)? "}"'
)


def without_marks(text: str) -> str:
    return spelled(text, dict.fromkeys(SPELLINGS, "") | {QUOTE: '"'})


def read_call(stream: TextStream, writer: EventWriter) -> Reading[bool]:
    """Read what follows `CALL`, and return whether it was a call. If not, nothing has been written."""
    yield from stream.read(SPACES)
    yield from stream.take("call:")
    yield from stream.read(SPACES)
    name = yield from stream.read(NAME)
    yield from stream.read(SPACES)
    if not writer.functions.find(name) or not (yield from stream.peek("{", END_CALL)):
        return False
    writer.start_call(name)
    if not (yield from stream.take("{")):
        writer.arguments("{}")
    elif (yield from _pour_object(stream, writer.arguments)):
        yield from stream.read(AFTER_ARGUMENTS)
        # If more follows, the object was closed too early. With the rest it is no JSON, so the client sees the mistake.
        writer.arguments(without_marks((yield from stream.read(REST_OF_CALL))))
    else:  # The rest is passed on as it is. The JSON stays open, so that no client takes it for other arguments.
        writer.arguments(without_marks((yield from stream.read(REST_OF_CALL))).rstrip("} \n"))
        writer.is_cut_off = yield from stream.at_end()
    yield from stream.take(END_CALL)
    return True


def _pour_object(stream: TextStream, sink: Sink) -> Reading[bool]:
    """Pass on an object as JSON, from after its opening brace, and return whether it was whole."""
    sink("{")
    closers = ["}"]
    separator = ""
    while closers:
        yield from stream.read(BETWEEN_ITEMS)
        if (yield from stream.take(closers[-1])):
            sink(closers.pop())
            separator = ", "
            continue
        sink(separator)
        if closers[-1] == "}":
            if not (yield from _pour_scalar(stream, sink, is_key=True)) or not (yield from stream.take(":")):
                return False
            sink(": ")
            yield from stream.read(SPACES)
        if bracket := (yield from stream.take("{", "[")):
            sink(bracket)
            closers.append("}" if bracket == "{" else "]")
        elif not (yield from _pour_scalar(stream, sink, is_key=False)):
            return False
        separator = "" if bracket else ", "
    return True


def _pour_scalar(stream: TextStream, sink: Sink, is_key: bool) -> Reading[bool]:
    """Returns whether there was a whole one. A bare word that is no number and no constant is a string."""
    if not (quote := (yield from stream.take(QUOTE, '"'))):
        word = (yield from stream.read(BARE_KEY if is_key else BARE_VALUE)).strip()
        if word and not is_key and (word in WORDS or re.fullmatch(NUMBER, word)):
            sink(WORDS.get(word, word))
        elif word:
            sink(to_json(word[1:-1] if word[0] == word[-1] == "'" else word))
        return bool(word)
    sink('"')
    is_closed = yield from (_pour_string if quote == QUOTE else hermes.pour_string)(stream, sink)
    if is_closed:
        yield from stream.read(SPACES)
    return is_closed


def _pour_string(stream: TextStream, sink: Sink) -> Reading[bool]:
    """A marker that cannot end a string is one that the model quotes, so it is spelled out."""
    while True:
        yield from stream.pour(PLAIN, lambda piece: sink(to_json(piece)[1:-1]))
        mark = yield from stream.take(QUOTE, CHANNEL, END_CHANNEL, CALL)
        if not mark:
            return False
        sink('"' if mark == QUOTE else SPELLINGS[mark])
        if mark == QUOTE:
            return True


def call_grammars(functions: list[Function], quote: str) -> tuple[list[str], list[str]]:
    """The grammar of each function's name and arguments, and the rules that they refer to besides `TEXT`."""
    rules = [f"string: {quote} TEXT? {quote}", f'key: (/{PLAIN_KEY}/ | string) ":"', ANY_VALUE]
    calls = []
    room = MAX_NOTATION_CHARACTERS
    for index, function in enumerate(functions):
        arguments = function.arguments_grammar()  # This also refuses a schema that cannot be enforced at all.
        grammar = _ValueGrammar(function, f"f{index}", quote, room)
        if own := grammar.arguments():
            arguments = own
            rules += grammar.rules
            room = grammar.room
        calls.append(f"{lark.literal(check_name(function))} {arguments}")
    return calls, rules


class _ValueGrammar:
    """Writes the rules for one function's arguments. They allow only what its schema does, but not all of that."""

    def __init__(self, function: Function, prefix: str, quote: str, room: int) -> None:
        self.function = function
        self.prefix = prefix
        self.quote = quote
        self.room = room  # How many more characters the rules may have.
        self.rules: list[str] = []
        self.references: dict[str, str] = {}  # The rule for each `$ref`.

    def arguments(self) -> str | None:
        """It is None if all of the arguments must be JSON."""
        if self.function.takes_nothing:
            return None
        try:
            return self._value(self.function.enforceable_schema)
        except (InvalidRequestError, RecursionError):
            return None

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return "any" if schema is True else self._as_json({"allOf": [schema]})
        keywords = schema.keys() - ANNOTATIONS
        types = schema.get("type", [])
        types = types if isinstance(types, list) else [types]
        if not keywords:
            return "any"
        if keywords == {"$ref"}:
            return self._referred(schema["$ref"])
        if keywords == {"anyOf"}:
            return self._rule(" | ".join(map(self._value, schema["anyOf"])))
        if keywords - {"type"} in ({"enum"}, {"const"}):
            return self._choice(schema, types)
        if not types or not keywords <= TYPE_KEYWORDS:
            return self._as_json(schema)
        ways = (SCALARS.get(name) or (self._array if name == "array" else self._object)(schema) for name in types)
        return self._rule(" | ".join(ways))

    def _referred(self, reference: str) -> str:
        if reference not in self.references:
            name = self.references[reference] = f"{self.prefix}_ref{len(self.references)}"
            self._rule(self._value(referred_to(reference, self.function.enforceable_schema)), name)
        return self.references[reference]

    def _choice(self, schema: JsonObject, types: list[str]) -> str:
        choices = schema["enum"] if "enum" in schema else [schema["const"]]
        kinds = {"string" if isinstance(one, str) else "null" if one is None else "other" for one in choices}
        if not choices or not kinds <= {"string", "null"}.intersection(types or kinds):
            return self._as_json(schema)
        return self._rule(" | ".join(SCALARS["null"] if one is None else self._string(one) for one in choices))

    def _array(self, schema: JsonObject) -> str:
        least = int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) if "maxItems" in schema else None
        if most is not None and most < max(least, 1):
            return self._as_json(schema)
        item = self._value(schema.get("items", True))
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {item}){repeats}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: JsonObject) -> str:
        properties = schema.get("properties", {})
        required = set(schema.get("required", []))
        unlisted = schema.get("additionalProperties", not properties)
        if (properties and unlisted is not False) or required - properties.keys():
            return self._as_json(schema)
        if len(properties) > MAX_FORCED_PARAMETERS:
            return self._as_json(schema)
        if not properties:
            member = "" if unlisted is False else f"key {self._value(unlisted)}"
            return f'"{{" ({member} ("," {member})*)? "}}"' if member else '"{" "}"'
        # The template sorts the keys, so the model does. `members` allows any of those so far, but at least one.
        members = ""
        may_be_empty = True
        for key in sorted(properties, key=str.lower):
            name = lark.literal(key) if re.fullmatch(PLAIN_KEY, key) else self._string(key)
            member = f'{name} ":" {self._value(properties[key])}'
            ways = [f'{members} ("," {member}){"" if key in required else "?"}'] if members else []
            members = self._rule(" | ".join([*ways, *[member] * may_be_empty]))
            may_be_empty = may_be_empty and key not in required
        return f'"{{" {members}{"?" * may_be_empty} "}}"'

    def _string(self, text: str) -> str:
        return f"{self.quote} {lark.literal(text) if text else ''} {self.quote}"

    def _as_json(self, schema: JsonObject) -> str:
        """A part that refers to the rest does not compile alone, and that raises."""
        if '"$ref"' in to_json(schema):
            raise InvalidRequestError("a part of the schema refers to the rest")
        return self._rule(self.function.grammar(schema))

    def _rule(self, text: str, name: str = "") -> str:
        name = name or f"{self.prefix}_{len(self.rules)}"
        self.rules.append(f"{name}: {text}")
        self.room -= len(self.rules[-1])
        if self.room < 0:
            raise InvalidRequestError("the grammar is too large")
        return name
