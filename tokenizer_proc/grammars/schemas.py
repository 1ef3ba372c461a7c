"""What the grammars and the parsers need to know of a JSON schema: its branches, and how much of it can be enforced."""

import json
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.grammars import lark

ANY_OBJECT = {"type": "object", "additionalProperties": True}
MAX_BRANCHES = 256  # The parser looks at no more of a schema than this for one value, since it runs on the event loop.
COMBINATIONS = ("anyOf", "oneOf", "allOf")
NAMED_SCHEMAS = ("properties", "$defs", "definitions")
NESTED_SCHEMAS = ("items", "prefixItems", "additionalProperties", *COMBINATIONS)


def branches(schema: Any, root: JsonObject) -> Iterator[JsonObject]:
    """A schema, and all that it refers to or combines. They all describe the same value."""
    pending = [schema]
    seen: set[int] = set()
    while pending and len(seen) < MAX_BRANCHES:
        branch = pending.pop()
        if isinstance(branch, dict) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            pending.append(referred_to(branch.get("$ref"), root))
            for keyword in COMBINATIONS:
                if isinstance(options := branch.get(keyword), list):
                    pending += options[:MAX_BRANCHES]


def moved(schema: JsonObject, pointer: str) -> JsonObject:
    """The schema with its references changed to suit a root that now lies at `pointer` inside another schema."""
    return dict(json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "{pointer}')))


def compiles(schema: JsonObject) -> bool:
    try:
        lark.json_schema("a schema", schema, lenient=True)
    except InvalidRequestError:
        return False
    return True


def loosened(schema: JsonObject, kept: Container[str] = ()) -> JsonObject:
    """The schema without the keywords that do not compile even alone, such as a pattern that looks ahead."""
    with suppress(RecursionError):
        if not compiles(schema):
            return dict(_loosened(schema, kept))
    return schema


def _loosened(schema: Any, kept: Container[str]) -> Any:
    if isinstance(schema, list):
        return [_loosened(item, kept) for item in schema]
    if not isinstance(schema, dict):
        return schema
    looser = {}
    for keyword, value in schema.items():
        if keyword in NAMED_SCHEMAS and isinstance(value, dict):
            looser[keyword] = {name: _loosened(inner, kept) for name, inner in value.items()}
        elif keyword in NESTED_SCHEMAS:
            looser[keyword] = _loosened(value, kept)
        elif keyword in kept or (keyword == "$ref" and str(value).startswith("#")) or compiles({keyword: value}):
            looser[keyword] = value
    return looser


def referred_to(reference: Any, root: JsonObject) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/", MAX_BRANCHES)[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
