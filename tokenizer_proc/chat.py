"""Bringing chat messages to the form that templates expect. Qwen3's drops anything else without a word."""

from typing import Any

from vsgl.protocol.checked import brief
from vsgl.protocol.errors import InvalidRequestError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def plain_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not messages:
        raise InvalidRequestError("messages is empty")
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain_message(message: dict[str, Any], name: str) -> dict[str, Any]:
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise InvalidRequestError(f"{name}.role must be one of {', '.join(ROLES)}, got {brief(role)}")
    match message.get("content"):
        case str(text):
            content = text
        case list(parts):
            content = "\n".join(_text_of(part, name) for part in parts)
        case None if role == "assistant":  # It may hold only tool calls.
            content = ""
        case other:
            raise InvalidRequestError(f"{name}.content must be text or a list of parts, got {brief(other)}")
    return {key: value for key, value in message.items() if value is not None} | {
        "role": ROLES[role],
        "content": content,
    }


def _text_of(part: object, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InvalidRequestError(f"{name}.content may hold only text parts, got {brief(part)}")
