"""Putting each tool's result where the model will take it for the result of its call.

Clients bind a result to its call by an id, and may send results in any order. Most templates leave the ids out, so the
model has only the order to go by.
"""

from collections import deque
from dataclasses import dataclass, field

from vsgl.protocol.validation import JsonObject

NO_RESULT = "[This call has no result.]"


@dataclass
class Turn:
    """A message other than a result, and the results that are to follow it."""

    message: JsonObject
    bound: dict[int, JsonObject] = field(default_factory=dict)  # By the place of their call in the message.
    loose: deque[JsonObject] = field(default_factory=deque)  # These follow it, and name no call that is waiting.

    def results(self) -> list[JsonObject]:
        """Loose results go to the calls that have none, in order. A gap is filled, or the next result would fill it."""
        results = []
        last_bound = max(self.bound, default=-1)
        for place, call in enumerate(self.message.get("tool_calls", [])):
            if place in self.bound:
                results.append(self.bound[place])
            elif self.loose:
                results.append(self.loose.popleft())
            elif place < last_bound:
                results.append({"role": "tool", "tool_call_id": call.get("id"), "content": NO_RESULT})
        return [*results, *self.loose]


def in_order_of_calls(messages: list[JsonObject]) -> list[JsonObject]:
    """Each message's results come right after it, one for each call, and in the order of the calls."""
    turns = [Turn({})]  # This holds any results that open the chat.
    # An id stands for the calls of the latest message that has it, since some clients count from 0 in every message.
    calls: dict[tuple[str, str], tuple[Turn, deque[int]]] = {}
    for message in messages:
        if message["role"] != "tool":
            turns.append(Turn(message))
            calls |= _calls_by_key(turns[-1])
            continue
        named = [("id", str(message.get("tool_call_id"))), ("name", str(message.get("name")))]
        turn, places = next((calls[key] for key in named if key in calls), (turns[-1], deque()))
        while len(places) > 1 and places[0] in turn.bound:
            places.popleft()
        if places and places[0] not in turn.bound:
            turn.bound[places[0]] = message
        elif places and turn is turns[-1]:  # One call's result has come in several messages.
            earlier = turn.bound[places[0]]
            turn.bound[places[0]] = earlier | {"content": f"{earlier['content']}\n{message['content']}"}
        else:
            turns[-1].loose.append(message)
    return [message for turn in turns for message in (turn.message, *turn.results())][1:]


def uncalled_as_user(messages: list[JsonObject]) -> list[JsonObject]:
    """A result that follows no call, as in a truncated chat, becomes the user's text."""
    written = []
    follows_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_call = bool(message.get("tool_calls"))
        elif not follows_call:
            message = {"role": "user", "content": message["content"]}
        written.append(message)
    return written


def with_short_ids(messages: list[JsonObject]) -> list[JsonObject]:
    """Number the calls and their results with nine digits, as Mistral's templates demand. They must be in order."""
    written = []
    count = 0
    waiting: deque[str] = deque()
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = deque(f"{number:09}" for number in range(count, count + len(calls)))
            count += len(calls)
            message = message | {"tool_calls": [call | {"id": own} for call, own in zip(calls, waiting, strict=True)]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": waiting.popleft() if waiting else "9" * 9}
        written.append(message)
    return written


def _calls_by_key(turn: Turn) -> dict[tuple[str, str], tuple[Turn, deque[int]]]:
    """A result that has no id may still have its function's name."""
    found: dict[tuple[str, str], tuple[Turn, deque[int]]] = {}
    for place, call in enumerate(turn.message.get("tool_calls", [])):
        for kind, key in [("id", call.get("id")), ("name", call["function"]["name"])]:
            if key:
                found.setdefault((kind, str(key)), (turn, deque()))[1].append(place)
    return found
