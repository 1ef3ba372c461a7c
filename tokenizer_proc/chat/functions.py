"""The functions that a chat offers, and what the parsers and the grammars need to know of their JSON schemas."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate
from vsgl.tokenizer_proc import lark

MAX_TOOLS = 256
MAX_BRANCHES = 256  # The parser looks at no more of a schema than this for one value, since it runs on the event loop.
COMBINATIONS = ("anyOf", "oneOf", "allOf")
# Each of these lets an object have properties that its schema does not list.
UNLISTED = ("$ref", *COMBINATIONS, "patternProperties", "propertyNames", "required", "minProperties")
NAMED_SCHEMAS = ("properties", "$defs", "definitions")
NESTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", *COMBINATIONS)


@dataclass(frozen=True)
class Function:
    name: str
    schema: JsonObject  # Of its arguments.
    strict: bool  # A forced call must match all of the schema. Otherwise it matches what llguidance can enforce.

    @property
    def takes_nothing(self) -> bool:
        is_closed = self.schema.get("additionalProperties", False) is False
        return is_closed and not any(self.schema.get(keyword) for keyword in ("properties", *UNLISTED))

    @cached_property
    def enforceable_schema(self) -> JsonObject:
        """The schema, or for a function that is not strict, as much of it as compiles."""
        if not self.strict and not _compiles(self.schema):
            with suppress(RecursionError):
                if _compiles(loosened := _loosened(self.schema)):
                    return dict(loosened)
            return {"type": "object", "additionalProperties": True}
        return self.schema

    def grammar(self, schema: JsonObject) -> str:
        """The grammar of JSON that matches this schema, which is this function's or is made from it."""
        return lark.json_schema(self.label, schema, lenient=not self.strict)

    def arguments_grammar(self) -> str:
        return lark.literal("{}") if self.takes_nothing else self.grammar(self.enforceable_schema)

    @property
    def label(self) -> str:
        return f"the parameters of {self.name!a:.80}"


Functions = dict[str, Function]  # By name.


def callable_functions(chat: Chat) -> Functions:
    """The functions among the chat's tools that its `tool_choice` lets the model call."""
    if len(chat.tools) > MAX_TOOLS:
        raise InvalidRequestError(f"there are {len(chat.tools):,} tools, and the limit is {MAX_TOOLS}")
    offered = {function.name: function for function in map(_function, chat.tools, range(MAX_TOOLS))}
    match chat.tool_choice:
        case "none":
            return {}
        case "auto" | "required":
            allowed = offered
        case {"allowed_tools": {"mode": "auto" | "required", "tools": list(named)}}:
            allowed = {function.name: function for function in (_chosen(tool, offered) for tool in named)}
        case named:
            function = _chosen(named, offered)
            allowed = {function.name: function}
    if chat.must_call and not allowed:
        raise InvalidRequestError("tool_choice is 'required', but there are no tools")
    return allowed


def branches(schema: Any, root: JsonObject) -> Iterator[JsonObject]:
    """A schema, and all that it refers to or combines. They all describe the same value."""
    pending = [schema]
    seen: set[int] = set()
    while pending and len(seen) < MAX_BRANCHES:
        branch = pending.pop()
        if isinstance(branch, dict) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            pending.append(_referred_to(branch.get("$ref"), root))
            for keyword in COMBINATIONS:
                if isinstance(options := branch.get(keyword), list):
                    pending += options[:MAX_BRANCHES]


def moved(schema: JsonObject, pointer: str) -> JsonObject:
    """The schema with its references changed to suit a root that now lies at `pointer` inside another schema."""
    return dict(json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "{pointer}')))


def to_json(value: Any) -> str:
    # A lone surrogate could not be sent as UTF-8, so it stays an escape.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def _function(tool: JsonObject, index: int) -> Function:
    match tool:
        case {"function": {"name": str(name), **rest}} if name:
            parameters = rest.get("parameters") or {"properties": {}}
            if isinstance(parameters, dict):
                # JSON Schema allows unlisted properties by default, but a function takes only those that it lists.
                closed = {"additionalProperties": False} if "properties" in parameters else {}
                return Function(name, {"type": "object", **closed, **parameters}, rest.get("strict") is True)
    raise InvalidRequestError(
        f'tools[{index}] must be {{"type": "function", "function": {{"name": ..., "parameters": {{...}}}}}}, '
        f"got {abbreviate(tool)}"
    )


def _chosen(choice: Any, offered: Functions) -> Function:
    match choice:
        case {"function": {"name": str(name)}}:
            if name not in offered:
                raise InvalidRequestError(f"tool_choice names {abbreviate(name)}, which is not among the tools")
            return offered[name]
    raise InvalidRequestError(
        'tool_choice must be none, auto, required, {"type": "function", "function": {"name": ...}} or '
        f'{{"type": "allowed_tools", "allowed_tools": {{"mode": ..., "tools": [...]}}}}, got {abbreviate(choice)}'
    )


def _referred_to(reference: Any, root: JsonObject) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/", MAX_BRANCHES)[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _compiles(schema: JsonObject) -> bool:
    try:
        lark.json_schema("a schema", schema, lenient=True)
    except InvalidRequestError:
        return False
    return True


def _loosened(schema: Any) -> Any:
    """The schema without the keywords that do not compile even alone, such as a pattern that looks ahead."""
    if isinstance(schema, list):
        return [_loosened(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _loosened(inner) for name, inner in value.items()}
        elif keyword in NESTED_SCHEMAS:
            kept[keyword] = _loosened(value)
        elif (keyword == "$ref" and str(value).startswith("#")) or _compiles({keyword: value}):
            kept[keyword] = value
    return kept
