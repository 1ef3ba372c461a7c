"""Rewriting a chat's messages into shapes that its template can show.

Each change depends only on a message and its neighbours. A chat's earlier turns are then written the same way each
time, so they stay cache hits.
"""

import secrets
from collections import deque
from collections.abc import Callable
from itertools import groupby, takewhile

from pydantic_core import from_json

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import parse_json
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat.tool_calls_hermes import escape_raw_controls

# Qwen's templates drop all thoughts before the last user message, unless that message is between these tags. A system
# message is no new question, so it wears them while the template runs. The random part lets us take off only our own.
NONCE = secrets.token_hex(16)
DISGUISE = (f"<tool_response>{NONCE}", f"{NONCE}</tool_response>")
INVALID_ARGUMENTS = "invalid_json"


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
        if is_user:
            merged.append(run[0] | {"content": "\n\n".join(message["content"] for message in run)})
        else:
            merged += run
    return merged


def with_opening_question(messages: list[JsonObject]) -> list[JsonObject]:
    """Put an empty question after the system's message. Compaction can leave none, and some templates demand one."""
    start = int(messages[0]["role"] == "system")
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def one_call_a_message(messages: list[JsonObject]) -> list[JsonObject]:
    """Split each message of several calls into one message for each, with that call's result after it."""
    written: list[JsonObject] = []
    waiting: deque[JsonObject] = deque()
    for message in messages:
        if message["role"] != "tool":
            written += waiting
            first, *later = message.get("tool_calls", [None])
            waiting = deque({"role": message["role"], "content": "", "tool_calls": [call]} for call in later)
            written.append(message | {"tool_calls": [first]} if later else message)
        else:
            written.append(message)
            if waiting:
                written.append(waiting.popleft())
    return [*written, *waiting]


def with_parsed_arguments(message: JsonObject, escape: Callable[[JsonObject], JsonObject]) -> JsonObject:
    """The arguments are escaped again, since JSON's own escapes can hide the spelling of a special token."""
    calls = []
    for call in message.get("tool_calls", []):
        arguments = call["function"]["arguments"]
        parsed = escape(_parse_arguments(arguments)) if isinstance(arguments, str) else arguments
        calls.append(call | {"function": call["function"] | {"arguments": parsed}})
    return message | {"tool_calls": calls} if calls else message


def _parse_arguments(text: str) -> JsonObject:
    """As much of the object as can be read. A token limit can cut a call off, and clients send such calls back."""
    data = escape_raw_controls(text).encode(errors="replace")
    try:
        parse_json(data)
    except InvalidRequestError:  # It has too many values.
        raise
    except (ValueError, RecursionError):
        pass
    try:
        arguments = from_json(data, allow_partial="trailing-strings")
    except ValueError:
        arguments = text
    if isinstance(arguments, dict):
        return arguments
    return {INVALID_ARGUMENTS: text} if arguments else {}  # The model should see the mistake that it was told of.
