"""A `format` schema as Ollama reads it: an object has only the properties that it lists, unless it says otherwise.

JSON Schema allows others by default, and the schemas that clients make from classes leave that default. A small model
would then add properties until its limit.
"""

from collections.abc import Iterator
from typing import Any

from vsgl.protocol.validation import JsonObject

MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")
COMBINATIONS = ("allOf", "anyOf", "oneOf")
HOLDERS_OF_SCHEMAS = ("items", "prefixItems", "additionalProperties", *COMBINATIONS)


def close_objects(schema: JsonObject) -> None:
    """This changes `schema` in place. One that merges objects is left alone, since closed ones exclude each other."""
    nodes = list(_nodes(schema))
    if any(map(_merges_objects, nodes)):
        return
    for node in nodes:
        listed = node.get("properties")
        required = _as_list(node.get("required", []))
        if listed and isinstance(listed, dict) and all(str(name) in listed for name in required):
            node.setdefault("additionalProperties", False)


def _merges_objects(node: JsonObject) -> bool:
    has_other_parts = any(key in node for key in ("$ref", *COMBINATIONS))
    return len(_as_list(node.get("allOf"))) > 1 or ("properties" in node and has_other_parts)


def _nodes(schema: JsonObject) -> Iterator[JsonObject]:
    """The schema and those inside it. The engine refuses what is malformed, so here that is only passed over."""
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            waiting += [one for key in MAPS_OF_SCHEMAS if isinstance(node.get(key), dict) for one in node[key].values()]
            waiting += [one for key in HOLDERS_OF_SCHEMAS if key in node for one in _as_list(node[key])]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
