"""Gemma 4's format: the rendering, the streaming parser and the grammar. A call's own are in `tool_calls_gemma`.

    <|channel>thought
    A thought.<channel|>Some text.<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>

The model stops at `<|tool_response>`. The results then stand inside its own turn, which goes on after them.
"""

import re
import secrets
from itertools import zip_longest

from vsgl.protocol.calls import Chat
from vsgl.protocol.messages import ThinkingBudget
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat.call_grammar import allows_several_calls, enforced_functions, free_names
from vsgl.tokenizer_proc.chat.chat_format import Constraint, Encode, Render
from vsgl.tokenizer_proc.chat.markers import PLAIN, TEXT_RULE, MarkerParser
from vsgl.tokenizer_proc.chat.streaming import MARKS, Reading
from vsgl.tokenizer_proc.chat.tool_calls_gemma import (
    CALL,
    CHANNEL,
    END_CALL,
    END_CHANNEL,
    QUOTE,
    SPELLINGS,
    call_grammars,
    read_call,
    without_marks,
)
from vsgl.tokenizer_proc.chat.tool_results import NO_RESULT, uncalled_as_user
from vsgl.tokenizer_proc.chat.tool_schemas import described, fitted_tools, unshown
from vsgl.tokenizer_proc.grammars import lark

THOUGHT = "thought\n"
LINE = re.compile(f"[^\n{MARKS}]*")
# The template writes a message's text after the results of its calls, and ends the turn there. The model wrote it
# before the calls. So it travels through the template in the first call's name, and is then moved in front of it.
CARRIER = secrets.token_hex(16)
CARRIED_TEXT = re.compile(f"({re.escape(SPELLINGS[CALL])}call:)?{CARRIER}(.*?){CARRIER}", re.DOTALL)
# The template skips a parameter with one of these names, so it has a suffix while the template runs. The template sorts
# the names, and the space keeps each in its place.
SKIPPED_NAMES = ("description", "type", "properties", "required", "nullable")
SUFFIX = f" {secrets.token_hex(16)}"
OUTSIDE_A_TURN = re.compile(r"<turn\|>\n(?!\s*(<\|turn>|\Z))")


class GemmaFormat:
    signature = "<|turn>model"
    marks = SPELLINGS
    tags = tuple(SPELLINGS.values())
    stops = ("<turn|>", "<|tool_response>")
    boundaries = ("<|turn>", "<tool_response|>", *stops)

    def render(self, messages: list[JsonObject], options: JsonObject, run: Render) -> str:
        tools = fitted_tools(options, _fitted_schema)
        for parameters in filter(None, (tool["function"].get("parameters") for tool in tools)):
            parameters["properties"] = _with_suffixes(parameters["properties"])
        prompt = run(_with_results_inside(messages), options | {"tools": tools or None})
        return _with_whole_turns(CARRIED_TEXT.sub(r"\2\1", prompt.replace(SUFFIX, "")))

    def outer_turn_ends(self, ids: list[int], encode: Encode) -> tuple[int, ...]:
        return ()

    def parser(self, chat: Chat, prompt: str, has_json_schema: bool) -> MarkerParser:
        return GemmaParser(chat, prompt)

    def answer_finder(self, chat: Chat, prompt: str) -> MarkerParser:
        return GemmaParser(chat, prompt)

    def grammar(self, constraint: Constraint, prompt: str, tag_ids: dict[str, int]) -> lark.Piece:
        token = {mark: lark.tag(spelling, tag_ids) for mark, spelling in SPELLINGS.items()}
        thought = open_thought = ""
        if _opens_thought(prompt):
            open_thought = "TEXT?"
            thought = f"{open_thought} {token[END_CHANNEL]}"
        elif constraint.is_chat and prompt in ("", "model\n"):  # Otherwise the thought is over or the answer has begun.
            open_thought = f"{token[CHANNEL]} {lark.literal(THOUGHT)} TEXT?"
            thought = f"({open_thought} {token[END_CHANNEL]})?"
        if not (chat := constraint.calls):
            return lark.Piece(f"{thought} ({constraint.answer})", [TEXT_RULE])

        is_free = constraint.answer is None and not chat.must_call
        calls, rules = call_grammars(enforced_functions(chat, is_free), token[QUOTE])
        if is_free and (names := free_names(chat)):
            calls.append(f'FREE_NAME "{{" (TEXT | {token[QUOTE]})*')
            rules.append(f"FREE_NAME: {names}")
        if calls:
            rules.append(f'call: {token[CALL]} "call:" ({" | ".join(calls)}) {token[END_CALL]}')
        if is_free:
            calling = "(call TEXT?)+"
            answer = "TEXT? (call TEXT?)*" if calls else "TEXT?"
        else:
            calling = "call+" if allows_several_calls(chat) else "call"
            answer = " | ".join(filter(None, [constraint.answer, calling]))
        from_thought = f" | {open_thought} {calling}" if open_thought and calls else ""  # A call ends a thought too.
        return lark.Piece(f"{thought} ({answer}){from_thought}", [TEXT_RULE, *rules])

    def thinking_budget(self, tokens: int, prompt: str, may_call: bool, encode: Encode) -> ThinkingBudget:
        before = encode("\n") if tokens else []  # This counts as a part of the thought.
        closing = (*before, *encode(SPELLINGS[END_CHANNEL]))
        tags = (SPELLINGS[CHANNEL] + THOUGHT, SPELLINGS[END_CHANNEL], SPELLINGS[CALL])
        return ThinkingBudget(tokens - len(before), closing, _opens_thought(prompt), tags)


class GemmaParser(MarkerParser):
    def read(self, prompt: str) -> Reading[None]:
        """The model sometimes adds an empty thought, or only its closing marker, after its answer."""
        stream = self.stream
        if _opens_thought(prompt):
            yield from self._read_thought()
        while not (yield from stream.at_end()):
            yield from stream.pour(PLAIN, self.answer)
            start = stream.mark()
            mark = yield from stream.take(*SPELLINGS)
            if mark == CHANNEL:
                while (yield from stream.take(CHANNEL)):  # The model sometimes repeats the marker.
                    pass
                yield from stream.take("thought")
                yield from stream.take("\n")
                yield from self._read_thought()
            elif mark != CALL or not (yield from read_call(stream, self.writer)):
                self.writer.text(without_marks(stream.since(start)))

    def _read_thought(self) -> Reading[None]:
        """A call ends a thought too, since the model sometimes leaves that open. The last newline is layout."""
        stream = self.stream
        while not (yield from stream.at_end()) and not (yield from stream.peek(CALL)):
            yield from stream.pour(LINE, self.writer.thought)
            if (yield from stream.take(END_CHANNEL, f"\n{END_CHANNEL}")):
                return
            self.writer.thought(without_marks((yield from stream.take("\n", QUOTE, CHANNEL, END_CALL))))


def _opens_thought(prompt: str) -> bool:
    return CHANNEL in prompt.rpartition(END_CHANNEL)[2]


def _fitted_schema(schema: JsonObject) -> JsonObject:
    """Only what the template shows is left. It would take an object's other keywords for its properties."""
    fitted: JsonObject = {}
    match schema:
        case {"type": "string", "enum": list(choices)}:
            fitted = {"enum": choices}
        case {"type": "array", "items": dict(items)}:
            fitted = {"items": _fitted_schema(items)}
        case {"type": "object"}:
            properties = {name: _fitted_schema(one) for name, one in schema.get("properties", {}).items()}
            fitted = {"properties": _with_suffixes(properties), "required": schema.get("required") or None}
    if isinstance(schema.get("type"), str):
        fitted["type"] = schema["type"]
    fitted["nullable"] = schema.get("nullable")
    fitted["description"] = described(schema, unshown(schema, {"description", *fitted})) or None
    return {"type": "any"} | {key: value for key, value in fitted.items() if value is not None}


def _with_suffixes(properties: JsonObject) -> JsonObject:
    return {name + SUFFIX if name in SKIPPED_NAMES else name: one for name, one in properties.items()}


def _with_whole_turns(prompt: str) -> str:
    """The model's turn goes on after a result, until another role speaks. The first templates open it again, none
    closes it, and the later ones open no turn for the second of two messages from the model.
    """
    prompt = prompt.replace("<tool_response|><|turn>model\n", "<tool_response|>")
    prompt = prompt.replace("<tool_response|><|turn>", "<tool_response|><turn|>\n<|turn>")
    return OUTSIDE_A_TURN.sub("<turn|>\n<|turn>model\n", prompt)


def _with_results_inside(messages: list[JsonObject]) -> list[JsonObject]:
    """Results go into the message that has their calls, since the first templates know them only there."""
    turns: list[tuple[JsonObject, list[str]]] = []
    for message in uncalled_as_user(messages):
        if message["role"] == "tool":
            turns[-1][1].append(message["content"])
        else:
            turns.append((message, []))
    return [_with_results(*turn) if turn[0].get("tool_calls") else turn[0] for turn in turns]


def _with_results(message: JsonObject, results: list[str]) -> JsonObject:
    first, *later = calls = message["tool_calls"]
    names = [call["function"]["name"] for call in calls]
    responses = [
        {"name": name or names[-1], "response": NO_RESULT if result is None else result}
        for name, result in zip_longest(names, results)
    ]
    carrying = first | {"function": first["function"] | {"name": CARRIER + message["content"] + CARRIER + names[0]}}
    return message | {"content": "", "tool_calls": [carrying, *later], "tool_responses": responses}
