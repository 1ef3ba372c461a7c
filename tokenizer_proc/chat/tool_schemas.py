"""Tools' schemas for a template that writes them in a notation of its own, and so knows only a few keywords.

A schema is first said in those keywords as far as it can be. The rest follows its description, as JSON. This is only
what the model is shown: a grammar enforces the schema as the client sent it.
"""

from collections.abc import Callable, Container
from typing import Any

from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat.functions import check_tools, to_json
from vsgl.tokenizer_proc.grammars.schemas import referred_to

MAX_INLINED_CHARACTERS = 2**14  # For each tool. A few references that refer to each other can stand for gigabytes.
DEFINITIONS = ("$defs", "definitions")
NOISE = ("title", "$schema", "$id", "$comment")


def fitted_tools(options: JsonObject, fit: Callable[[JsonObject], JsonObject]) -> list[JsonObject]:
    """The tools among a template's variables. `chat_template_kwargs` may have put anything in place of the chat's."""
    return [_fitted_tool(tool, fit) for tool in check_tools(options["tools"] or [])]


def unshown(schema: JsonObject, shown: Container[str]) -> JsonObject:
    return {key: value for key, value in schema.items() if key not in shown}


def described(owner: JsonObject, rest: JsonObject) -> str:
    """The description of a function or a schema, and after it the keywords in `rest`."""
    return " ".join(filter(None, [str(owner.get("description") or ""), to_json(rest) if rest else ""]))


def _fitted_tool(tool: JsonObject, fit: Callable[[JsonObject], JsonObject]) -> JsonObject:
    """`fit` gets each parameter's plain schema. What is said of them all goes into the function's description."""
    function = tool["function"]
    parameters = function.get("parameters") or {}
    simplifier = _Simplifier(parameters)
    schema = simplifier.plain(parameters)
    if simplifier.has_references:
        schema |= {key: parameters[key] for key in DEFINITIONS if key in parameters}
    rest = unshown(schema, ("type", "properties", "required"))
    function = function | {"description": described(function, rest)}
    if parameters:
        properties = {name: fit(one) for name, one in schema.get("properties", {}).items()}
        function["parameters"] = schema | {"type": "object", "properties": properties}
    return tool | {"function": function}


class _Simplifier:
    def __init__(self, root: JsonObject) -> None:
        self.root = root
        self.room = MAX_INLINED_CHARACTERS
        self.has_references = False  # Some could not be written out, so the model needs their definitions.

    def plain(self, schema: Any, inside: tuple[str, ...] = ("#",)) -> JsonObject:
        """The schema with references written out, and with `nullable` in place of a union with null.

        `inside` has the references that are being written out. In the result, `properties` is always a dict of dicts.
        """
        if not isinstance(schema, dict):
            return {"not": {}} if schema is False else {}
        plain: JsonObject = {}
        merged: JsonObject = {}  # The schema's own keywords come before these.
        for key, value in schema.items():
            match key, value:
                case "$ref", _ if self.room > 0 and value not in inside and (target := referred_to(value, self.root)):
                    self.room -= len(to_json(target))
                    merged |= self.plain(target, (*inside, value))
                case "$ref", _:
                    self.has_references = True
                    plain[key] = value
                case (("anyOf" | "oneOf" | "allOf"), list()):
                    ways = [self.plain(way, inside) for way in value]
                    others = [way for way in ways if way.get("type") != "null"]
                    if len(others) == 1:
                        merged |= others[0] | ({"nullable": True} if len(ways) > 1 else {})
                    else:
                        plain[key] = ways
                case (("properties" | "patternProperties"), dict()):
                    plain[key] = {name: self.plain(one, inside) for name, one in value.items()}
                case (("items" | "additionalProperties" | "propertyNames"), dict()):
                    plain[key] = self.plain(value, inside)
                case ("properties", _) | ("additionalProperties", False):
                    pass  # The first is malformed, and a model assumes the second.
                case _ if key not in (*NOISE, *DEFINITIONS):
                    self.has_references |= '"$ref"' in to_json(value)
                    plain[key] = value
        properties = merged.get("properties", {}) | plain.get("properties", {})
        return _with_one_type(merged | plain | ({"properties": properties} if properties else {}))


def _with_one_type(schema: JsonObject) -> JsonObject:
    match schema:
        case {"type": [kind, "null"] | ["null", kind]}:
            schema = schema | {"type": kind, "nullable": True}
        case {"type": [kind]}:
            schema = schema | {"type": kind}
    match schema:
        case {"enum": list(choices)} if {type(one) for one in choices} - {type(None)} == {str}:
            words = [one for one in choices if one is not None]
            nullable = {"nullable": True} if None in choices and "type" not in schema else {}
            return schema | {"type": "string", "enum": words} | nullable
        case {"properties": _}:
            return {"type": "object"} | schema
    return schema
