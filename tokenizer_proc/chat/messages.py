"""Checking a chat's messages, and bringing them to the one form that templates expect.

This matters because a template such as Qwen3's silently drops a role or a content that it does not know.
"""

from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from vsgl.protocol.calls import left_out
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate
from vsgl.tokenizer_proc.chat.image_parts import IMAGE_TYPES, Sight, is_image, mark

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
MAX_MESSAGES = 20_000
# The parts that are not text, by their types in the three APIs.
MEDIA = {
    **dict.fromkeys(IMAGE_TYPES, "image"),
    **dict.fromkeys(["file", "input_file"], "file"),
    **dict.fromkeys(["input_audio", "audio_url"], "audio"),
    **dict.fromkeys(["video", "video_url"], "video"),
    "document": "document",
}


def normalize_messages(messages: list[JsonObject], sight: Sight) -> list[JsonObject]:
    """Each content becomes one text. For a model that can see, that has a mark in the place of each image."""
    if not messages:
        raise InvalidRequestError("messages is empty")
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequestError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    marks = map(mark, count())
    normalized = [_normalize_message(one, f"messages[{index}]", sight, marks) for index, one in enumerate(messages)]
    _refuse_new_media([message for message in messages if ROLES[message["role"]] != "system"], sight)
    return normalized


def _refuse_new_media(messages: list[JsonObject], sight: Sight) -> None:
    """The model must not answer about a picture that it never got. Elsewhere a sentence takes the picture's place."""
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        messages = messages[:-1]  # This is the start of the answer.
    before = next((message for message in reversed(messages) if message["role"] != "user"), None)
    if before and before["role"] == "tool":  # Some agents send what a tool has read as a user's message after that.
        return
    # Only the very last message counts. A client keeps a refused one, and the user must be able to go on after it.
    match messages:
        case [*_, {"role": "user", "content": list(parts)}]:
            for kind in filter(
                None, (MEDIA.get(part["type"]) for part in parts if not (sight.sees and is_image(part)))
            ):
                raise InvalidRequestError(
                    f"this model reads only {sight.reads}, so it cannot take the {kind} in the last user message; "
                    f"leave that out{sight.remedy if kind == 'image' else ''}"
                )


def _normalize_message(message: JsonObject, path: str, sight: Sight, marks: Iterator[str]) -> JsonObject:
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise InvalidRequestError(f"{path}.role must be one of {', '.join(ROLES)}, got {abbreviate(role)}")
    match message.get("content"):
        case str(text):
            content = text
        case list(parts):
            content = _join_parts(parts, path, sight, marks)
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


def _join_parts(parts: list[Any], path: str, sight: Sight, marks: Iterator[str]) -> str:
    """Texts that follow each other are lines. Nothing is put beside an image, since a template puts nothing there."""
    pieces: list[str] = []
    for is_seen, group in groupby(parts, lambda part: sight.sees and is_image(part)):
        run = list(group)
        pieces += [next(marks) for _ in run] if is_seen else ["\n".join(_text_of(part, path, sight) for part in run)]
    return "".join(pieces)


def _text_of(part: object, path: str, sight: Sight) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind in MEDIA:
            return left_out(MEDIA[kind], sight.reads)
    kinds = "text and image_url" if sight.sees else "text"
    raise InvalidRequestError(f"{path}.content may hold only {kinds} parts, got {abbreviate(part)}")
