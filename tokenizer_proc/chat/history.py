"""Rewriting a chat's messages into shapes that its template can show.

Each change depends only on a message and its neighbours. A chat's earlier turns are then written the same way each
time, so they stay cache hits.
"""

import secrets
from itertools import groupby, takewhile

from pydantic_core import from_json

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import parse_json
from vsgl.protocol.validation import JsonObject

# Qwen's templates drop all thoughts before the last user message, unless that message is between these tags. A system
# message is no new question, so it wears them while the template runs. The random part lets us take off only our own.
NONCE = secrets.token_hex(16)
DISGUISE = (f"<tool_response>{NONCE}", f"{NONCE}</tool_response>")


def merge_leading_system(messages: list[JsonObject]) -> list[JsonObject]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(message["content"] for message in leading)}, *messages[len(leading) :]]


def late_system_as_user(messages: list[JsonObject]) -> list[JsonObject]:
    """Write each system message that follows another role's as user text, in its place. See `remove_disguises`."""
    written = []
    roles = set()
    for message in messages:
        roles.add(message["role"])
        if message["role"] == "system" and len(roles) > 1:
            content = message["content"].join(DISGUISE) if "user" in roles else message["content"]
            written.append({"role": "user", "content": content})
        else:
            written.append(message)
    return written


def remove_disguises(prompt: str) -> str:
    return prompt.replace(DISGUISE[0], "").replace(DISGUISE[1], "")


def merge_user_runs(messages: list[JsonObject]) -> list[JsonObject]:
    """Join neighbouring user messages, for a template that wants the roles to alternate."""
    merged: list[JsonObject] = []
    for is_user, group in groupby(messages, lambda message: message["role"] == "user"):
        run = list(group)
        merged += [run[0] | {"content": "\n\n".join(message["content"] for message in run)}] if is_user else run
    return merged


def one_call_a_message(messages: list[JsonObject]) -> list[JsonObject]:
    """Split each message of several calls into one message for each, with that call's result after it."""
    written = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            written.append(message)
            continue
        start = position
        while position < len(messages) and messages[position]["role"] == "tool":
            position += 1
        # Results may come in any order. One whose id names no call belongs to the call with its own position.
        places = {call["id"]: place for place, call in enumerate(calls) if isinstance(call.get("id"), str)}
        results: list[list[JsonObject]] = [[] for _ in calls]
        for place, result in enumerate(messages[start:position]):
            results[places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        for place, call in enumerate(calls):
            words = {"role": message["role"], "content": ""} if place else message
            written += [words | {"tool_calls": [call]}, *results[place]]
    return written


def with_parsed_arguments(message: JsonObject) -> JsonObject:
    for call in message.get("tool_calls", []):
        function = call["function"]
        if isinstance(function["arguments"], str):
            function["arguments"] = _parse_arguments(function["arguments"].encode(errors="replace"))
    return message


def _parse_arguments(data: bytes) -> JsonObject:
    """As much of the object as can be read. A token limit can cut a call off, and clients send such calls back."""
    try:
        parse_json(data)
    except InvalidRequestError:  # It has too many values.
        raise
    except (ValueError, RecursionError):
        pass
    try:
        arguments = from_json(data, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
