"""What the agents' APIs hold that a chat has no shape for: hosted tools, deferred tools and other blocks."""

import json
from collections.abc import Sized
from typing import Any

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate

# These keys of a block hold bookkeeping, or data that only its maker's models can read.
OPAQUE = {"id", "status", "cache_control", "signature", "encrypted_content", "encrypted_index"}


def refuse_only_hosted(hosted: list[Any], callable_tools: Sized) -> None:
    """Coding agents offer web search unasked, so among other tools a hosted one is left out.

    Alone, it is a request to run that tool. The agent would show the model's own words as its results.
    """
    if hosted and not len(callable_tools):
        raise InvalidRequestError(
            f"this server has no {abbreviate(hosted[0])} tool, since it runs none itself; offer functions instead"
        )


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> JsonObject:
    """A tool in a chat's shape. The engine checks it."""
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def definitions(tools: list[JsonObject]) -> str:
    """How deferred tools appear where they were found. At the top, each would change all of the prompt after it."""
    lines = "\n".join(_json_text(tool) for tool in tools)
    return f"You can now call these functions too:\n<tools>\n{lines}\n</tools>" if tools else "No tools were found."


def block_text(block: JsonObject) -> str:
    """A block of a kind that vsgl does not know, as JSON, so that its text reaches the model. It may have none."""
    readable = json.loads(_json_text(block), object_hook=_without_opaque)
    return _json_text(readable) if readable.keys() - {"type"} else ""


def _without_opaque(value: JsonObject) -> JsonObject:
    is_binary = value.get("type") in ("base64", "redacted_thinking", "image_generation_call")
    return {key: item for key, item in value.items() if key not in OPAQUE and (key == "type" or not is_binary)}


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise InvalidRequestError("a block or a tool is nested too deeply") from None
