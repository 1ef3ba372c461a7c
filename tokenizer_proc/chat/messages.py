"""Checking a chat's messages, and bringing them to the one form that templates expect.

This matters because a template such as Qwen3's silently drops a role or a content that it does not know.
"""

from typing import Any

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
MAX_MESSAGES = 20_000


def normalize_messages(messages: list[JsonObject]) -> list[JsonObject]:
    if not messages:
        raise InvalidRequestError("messages is empty")
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequestError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    return [_normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalize_message(message: JsonObject, path: str) -> JsonObject:
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise InvalidRequestError(f"{path}.role must be one of {', '.join(ROLES)}, got {abbreviate(role)}")
    match message.get("content"):
        case str(text):
            content = text
        case list(parts):
            content = "\n".join(_text_of(part, path) for part in parts)
        case None if role == "assistant":  # An assistant's message may hold only tool calls, or a refusal.
            content = refusal if isinstance(refusal := message.get("refusal"), str) else ""
        case other:
            raise InvalidRequestError(f"{path}.content must be text or a list of parts, got {abbreviate(other)}")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise InvalidRequestError(f"{path}.tool_calls must be a list, got {abbreviate(calls)}")
    normalized = message | {
        "role": ROLES[role],
        "content": content,
        "reasoning_content": message.get("reasoning_content") or message.get("reasoning"),
        "tool_calls": [_normalize_call(call, path) for call in calls] or None,
    }
    return {key: value for key, value in normalized.items() if value is not None}


def _normalize_call(call: Any, path: str) -> JsonObject:
    match call:
        case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
            arguments = rest.get("arguments") or "{}"
            if isinstance(arguments, str | dict):
                return {**call, "function": {"name": name, "arguments": arguments}}
    raise InvalidRequestError(
        f"each of {path}.tool_calls must have a function's name and arguments, got {abbreviate(call)}"
    )


def _text_of(part: object, path: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise InvalidRequestError(f"{path}.content may hold only text parts, got {abbreviate(part)}")
