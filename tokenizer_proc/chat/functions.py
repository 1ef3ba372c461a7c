"""The functions that a chat offers: which the model is shown, and which it may call."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate
from vsgl.tokenizer_proc.grammars import lark
from vsgl.tokenizer_proc.grammars.schemas import ANY_OBJECT, COMBINATIONS, compiles, loosened

MAX_TOOLS = 256  # Deferred tools do not count.
# Each of these lets an object have properties that its schema does not list.
UNLISTED = ("$ref", *COMBINATIONS, "patternProperties", "propertyNames", "required", "minProperties")


@dataclass(frozen=True)
class Function:
    name: str
    schema: JsonObject  # Of its arguments.
    strict: bool  # Every call must match all of the schema. Otherwise a forced one matches what can be enforced.

    @property
    def takes_nothing(self) -> bool:
        is_closed = self.schema.get("additionalProperties", False) is False
        return is_closed and not any(self.schema.get(keyword) for keyword in ("properties", *UNLISTED))

    @cached_property
    def enforceable_schema(self) -> JsonObject:
        """The schema, or for a function that is not strict, as much of it as compiles."""
        if self.strict:
            return self.schema
        return schema if compiles(schema := loosened(self.schema)) else ANY_OBJECT

    def grammar(self, schema: JsonObject) -> str:
        """The grammar of JSON that matches this schema, which is this function's or is made from it."""
        return lark.json_schema(self.label, schema, lenient=not self.strict)

    def arguments_grammar(self) -> str:
        return lark.literal("{}") if self.takes_nothing else self.grammar(self.enforceable_schema)

    @property
    def label(self) -> str:
        return f"the parameters of {self.name!a:.80}"


@dataclass(frozen=True)
class Functions:
    """What the model may call. It is false if that is nothing."""

    listed: dict[str, Function]  # By name.
    # A call to a name that is not listed is still a call. The agent then tells the model so, and the model tries again.
    allows_unlisted: bool = False

    def __bool__(self) -> bool:
        return bool(self.listed)

    def find(self, name: str) -> Function | None:
        unlisted = Function(name, ANY_OBJECT, strict=False) if name and self.allows_unlisted else None
        return self.listed.get(name, unlisted)


def shown_tools(chat: Chat) -> list[JsonObject]:
    """The tools at the top of the prompt. They do not depend on `tool_choice`, so that it costs no cache hit.

    A deferred tool is callable, but its definition is in the result of the search that found it.
    """
    shown = [tool for tool in chat.tools if not tool.get("defer_loading")] or chat.tools
    _check_count(shown)
    return [{key: value for key, value in tool.items() if key != "defer_loading"} for tool in shown]


def check_tools(tools: object) -> list[JsonObject]:
    """Refuse what is not a list of tools in OpenAI's shape."""
    if not isinstance(tools, list):
        raise InvalidRequestError(f"tools must be a list, got {abbreviate(tools)}")
    _check_count(tools)
    for index, tool in enumerate(tools):
        _function(tool, index)
    return tools


def callable_functions(chat: Chat) -> Functions:
    """The functions among the chat's tools that its `tool_choice` lets the model call."""
    offered = {function.name: function for function in map(_function, chat.tools, count())}
    match chat.tool_choice:
        case "none":
            allowed = {}
        case "auto" | "required":
            allowed = offered
        case {"allowed_tools": {"mode": "auto" | "required", "tools": list(named)}}:
            allowed = {function.name: function for function in (_chosen(tool, offered) for tool in named)}
        case named:
            function = _chosen(named, offered)
            allowed = {function.name: function}
    if chat.must_call and not allowed:
        raise InvalidRequestError("tool_choice is 'required', but there are no tools")
    return Functions(allowed, allows_unlisted=bool(allowed) and chat.tool_choice == "auto")


def to_json(value: Any) -> str:
    # A lone surrogate could not be sent as UTF-8, so it stays an escape.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def _check_count(tools: list[JsonObject]) -> None:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequestError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS}")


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


def _chosen(choice: Any, offered: dict[str, Function]) -> Function:
    match choice:
        case {"function": {"name": str(name)}}:
            if name not in offered:
                raise InvalidRequestError(f"tool_choice names {abbreviate(name)}, which is not among the tools")
            return offered[name]
    raise InvalidRequestError(
        'tool_choice must be none, auto, required, {"type": "function", "function": {"name": ...}} or '
        f'{{"type": "allowed_tools", "allowed_tools": {{"mode": ..., "tools": [...]}}}}, got {abbreviate(choice)}'
    )
