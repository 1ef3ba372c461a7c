"""The `context` of `/api/generate`: a list of numbers that a client sends back to go on with a conversation.

Ollama's are token ids. Ours are the bytes of the conversation's JSON, so that the next turn is a chat like any other:
the template closes the last turn and drops its thought, and the user's text is still told apart from special tokens.
It keeps no images, since a photo would become millions of numbers.
"""

import json
from contextlib import suppress

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import parse_json
from vsgl.protocol.validation import JsonObject

IMAGE_GONE = "[The image here is no longer shown.]"


def write_context(messages: list[JsonObject]) -> list[int]:
    return list(json.dumps([[one["role"], _text(one["content"])] for one in messages], ensure_ascii=False).encode())


def _text(content: str | list[JsonObject] | None) -> str | None:
    return "\n".join(str(part.get("text", IMAGE_GONE)) for part in content) if isinstance(content, list) else content


def read_context(context: list[int]) -> list[JsonObject]:
    """The engine checks the messages, as it would those of `/api/chat`."""
    with suppress(ValueError, TypeError, RecursionError):
        return [{"role": role, "content": content} for role, content in parse_json(bytes(context) or b"[]")]
    raise InvalidRequestError(
        "context is not one that this server has returned; send that back unchanged, or start anew without it"
    )
