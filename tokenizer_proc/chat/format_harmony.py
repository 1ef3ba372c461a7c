"""gpt-oss's format, harmony: the rendering, the streaming parser and the grammar.

The prompt ends with `<|start|>assistant`, and the output is a row of messages, each a header and a body:

    <|channel|>analysis<|message|>A thought.<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A preamble, which is for the user.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>

An answer is on the channel `final`, and ends with `<|return|>`. A message with a recipient is a call, whatever its
channel, and the recipient may also come before the channel. `<|call|>` ends the turn, so a turn has one call at most.
"""

import re
import secrets
from functools import partial
from itertools import dropwhile, takewhile

from vsgl.protocol.calls import Chat
from vsgl.protocol.messages import ThinkingBudget
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat import tool_calls_hermes as hermes
from vsgl.tokenizer_proc.chat.call_grammar import enforced_functions, free_names
from vsgl.tokenizer_proc.chat.chat_format import Constraint, Encode, Render
from vsgl.tokenizer_proc.chat.functions import to_json
from vsgl.tokenizer_proc.chat.markers import PLAIN, TEXT_RULE, MarkerParser, check_name, marks_for, spelled
from vsgl.tokenizer_proc.chat.streaming import MARKS, SPACES, Reading, Sink
from vsgl.tokenizer_proc.chat.tool_results import uncalled_as_user
from vsgl.tokenizer_proc.chat.tool_schemas import described, fitted_tools, unshown
from vsgl.tokenizer_proc.grammars import lark

SPELLINGS = marks_for("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>")
START, END, CHANNEL, MESSAGE, CONSTRAIN = SPELLINGS
ROLE = "assistant"
NAMESPACE = "functions."
NEXT = f"{END}{START}{ROLE}"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final"))

HEADER = re.compile(f"[^{START}{END}{MESSAGE}{{]*")  # If a call lacks its `MESSAGE`, the arguments end the header.
CHANNEL_NAME = re.compile(rf"{CHANNEL}\s*(\w*)")
RECIPIENT = re.compile(rf"to=(?!{ROLE}(?![^\s{MARKS}]))([^\s{MARKS}]+)")
HEADER_WORDS = re.compile(rf"({CHANNEL}\s*(analysis|commentary|final)?|to=[^\s{MARKS}]+|{CONSTRAIN}\w*)( json\b)?")
LONGEST_HEADER = 120  # In characters. What is longer has a body in it.
# The template writes any effort as it is, but the model knows only three.
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# The template takes text before a call for a thought, and drops it once an answer follows. It is a preamble, though. So
# the call's name carries the number of its message through the template, and the text is then put in front of the call.
CARRIER = secrets.token_hex(16)
CARRIED_NUMBER = re.compile(rf"(<\|start\|>{ROLE}(?:<\|channel\|>\w+)? to=functions\.)?{CARRIER}(\d+):")
SCALARS = [{"type": name} for name in ("string", "number", "integer", "boolean")]


class HarmonyFormat:
    signature = spelled(START + ROLE, SPELLINGS)
    marks = SPELLINGS
    tags = tuple(SPELLINGS.values())
    stops = ("<|return|>", "<|call|>")
    boundaries = (SPELLINGS[START], *stops)

    def render(self, messages: list[JsonObject], options: JsonObject, run: Render) -> str:
        """The template has no switch for thinking. So to turn it off, the prompt goes on to where a thought is over."""
        is_off = options.get("enable_thinking") is False
        tools = fitted_tools(options, _fitted_parameter)
        options = options | {"tools": tools or None}
        if isinstance(effort := options.get("reasoning_effort", "none" if is_off else None), str):
            options["reasoning_effort"] = EFFORTS.get(effort, effort)
        fitted = [_fitted_message(message, number) for number, message in enumerate(uncalled_as_user(messages))]
        prompt = CARRIED_NUMBER.sub(partial(_with_preamble, messages), run(fitted, options))
        if is_off and prompt.endswith(self.signature):
            return prompt + spelled(ANALYSIS + NEXT if tools else FINAL, SPELLINGS)
        return prompt

    def outer_turn_ends(self, ids: list[int], encode: Encode) -> tuple[int, ...]:
        """No stop token ends a message. The instructions are several messages, and so may be the start of an answer."""
        (start,) = encode(SPELLINGS[START])
        system, developer, assistant = (encode(SPELLINGS[START] + role) for role in ("system", "developer", ROLE))

        def is_from(place: int, *headers: list[int]) -> bool:
            return any(ids[place : place + len(header)] == header for header in headers)

        starts = [place for place, token in enumerate(ids) if token == start]
        turns = list(dropwhile(lambda place: is_from(place, system, developer), starts))
        answer = list(takewhile(lambda place: is_from(place, assistant), reversed(starts)))
        return tuple(turns[:1] + answer[-1:])

    def parser(self, chat: Chat, prompt: str, has_json_schema: bool) -> MarkerParser:
        return HarmonyParser(chat, prompt)

    def answer_finder(self, chat: Chat, prompt: str) -> MarkerParser:
        return HarmonyParser(chat, prompt)

    def grammar(self, constraint: Constraint, prompt: str, tag_ids: dict[str, int]) -> lark.Piece:
        answer = constraint.answer
        chat = constraint.calls
        is_free = chat is not None and answer is None and not chat.must_call
        calls = _calls_grammar(chat, is_free, tag_ids) if chat else []
        rules = [TEXT_RULE, f"next: {_grammar_of(NEXT, tag_ids)}", *[f"call: {' | '.join(calls)}"] * bool(calls)]
        answers = ["TEXT?"] if is_free else [f"({answer})"] * (answer is not None)
        header = _open_header(prompt)
        if header is None and not constraint.is_chat and prompt != ROLE:
            return lark.Piece(answers[0])
        if header is not None and not _is_thought(header):
            return lark.Piece(" | ".join([*answers, *["next call"] * bool(calls)]), rules)

        opening = f"{_grammar_of(CHANNEL + 'final', tag_ids)} {_end_of_header(tag_ids)}"
        ways = " | ".join([*(f"{opening} {one}" for one in answers), *["call"] * bool(calls)])
        thought = "TEXT? next" if header else f"({_grammar_of(ANALYSIS, tag_ids)} TEXT? next)?"
        preamble = f"({_grammar_of(COMMENTARY, tag_ids)} TEXT? next)?" if is_free else ""
        return lark.Piece(f"{thought} {preamble} ({ways})", rules)

    def thinking_budget(self, tokens: int, prompt: str, may_call: bool, encode: Encode) -> ThinkingBudget:
        closing = encode(spelled(NEXT if may_call else NEXT + FINAL, SPELLINGS))
        tags = (spelled(ANALYSIS, SPELLINGS), SPELLINGS[END])
        return ThinkingBudget(tokens, tuple(closing), _is_thought(_open_header(prompt) or ""), tags)


class HarmonyParser(MarkerParser):
    def __init__(self, chat: Chat, prompt: str) -> None:
        super().__init__(chat, prompt)
        self.used: set[Sink] = set()

    def read(self, prompt: str) -> Reading[None]:
        if (header := _open_header(prompt)) is not None:
            yield from self._read_body(header, "")
        while not (yield from self.stream.at_end()):
            header, begun = yield from self._read_header()
            yield from self._read_body(header, begun)

    def _read_header(self) -> Reading[tuple[str, str]]:
        """Returns the header, and the start of a body that has run into it. Text with no header is the answer."""
        stream = self.stream
        if (yield from stream.take(START)):
            yield from stream.take(ROLE)
        yield from stream.read(SPACES)
        if not (yield from stream.peek(CHANNEL, CONSTRAIN, MESSAGE, "to=")):
            return "", ""
        header = yield from stream.read(HEADER)
        if (yield from stream.take(MESSAGE)):
            return header, ""
        if (yield from stream.at_end()) and not stream.stopped and len(header) <= LONGEST_HEADER:
            return "", ""  # A limit has cut the header off, perhaps in the middle of a name.
        return header, HEADER_WORDS.sub("", header).lstrip()

    def _read_body(self, header: str, begun: str) -> Reading[None]:
        writer = self.writer
        recipient = RECIPIENT.search(header)
        name = recipient[1].removeprefix(NAMESPACE) if recipient else ""
        if writer.functions.find(name):
            yield from self._read_call(name, begun)
        elif recipient:  # Nobody can make this call, so the user is shown it.
            self._start_paragraph(writer.text, f"{recipient[0]} {begun}")
            yield from self._pour_body(writer.text)
        elif begun or not (yield from self._is_body_over()):
            is_thought = _is_thought(header)
            self._start_paragraph(writer.thought if is_thought else writer.text, begun)
            yield from self._pour_body(writer.thought if is_thought else self.answer)
        yield from self.stream.take(END)

    def _start_paragraph(self, sink: Sink, begun: str) -> None:
        """A blank line divides two messages of one kind."""
        sink(f"\n\n{begun}" if sink in self.used else begun)
        self.used.add(sink)

    def _read_call(self, name: str, begun: str) -> Reading[None]:
        """Arguments that are no JSON object are passed on as they are, so that the client sees the mistake."""
        stream = self.stream
        writer = self.writer
        yield from stream.read(SPACES)
        if begun or not (yield from stream.take("{")):
            writer.start_call(name)
            writer.arguments(begun)
            is_cut_off = (yield from stream.at_end()) and not stream.stopped
            if not begun and not is_cut_off and (yield from self._is_body_over()):
                writer.arguments("{}")
        elif (yield from hermes.pour_call(stream, writer, name, "{")):
            yield from stream.read(SPACES)
            while (yield from stream.take("}")):  # Models often close one brace too many.
                yield from stream.read(SPACES)
        yield from self._pour_body(writer.arguments)

    def _is_body_over(self) -> Reading[bool]:
        return (yield from self.stream.at_end()) or bool((yield from self.stream.peek(START, END, CHANNEL)))

    def _pour_body(self, sink: Sink) -> Reading[None]:
        """A new header ends a body too, since the model sometimes leaves out `END`."""
        yield from self.stream.pour(PLAIN, sink)
        while (yield from self.stream.take(MESSAGE, CONSTRAIN)):
            yield from self.stream.pour(PLAIN, sink)


def _open_header(prompt: str) -> str | None:
    """The header of the message whose body the prompt ends in, if it does."""
    header, has_body, _ = prompt.rpartition(END)[2].partition(MESSAGE)
    return header if has_body else None


def _is_thought(header: str) -> bool:
    """The small model sometimes names two channels, and means the second."""
    return CHANNEL_NAME.findall(header)[-1:] == ["analysis"]


def _fitted_message(message: JsonObject, number: int) -> JsonObject:
    if message.get("tool_calls") and message["content"]:
        first, *later = message["tool_calls"]
        function = first["function"] | {"name": f"{CARRIER}{number}:{first['function']['name']}"}
        message = message | {"content": "", "tool_calls": [first | {"function": function}, *later]}
    thought = str(message.get("reasoning_content") or message.get("thinking") or "")
    return message | {"thinking": thought} if thought else message


def _with_preamble(messages: list[JsonObject], carried: re.Match[str]) -> str:
    """The header of a result repeats the call's name, and there the number is only removed."""
    header, number = carried.groups()
    if not header:
        return ""
    return f"{spelled(START + ROLE + COMMENTARY, SPELLINGS)}{messages[int(number)]['content']}{SPELLINGS[END]}{header}"


def _fitted_parameter(schema: JsonObject) -> JsonObject:
    """The template joins a description, and the default of a choice, to its own text, so both must be text."""
    fitted = schema | {"description": described(schema, unshown(schema, {"description", "default", *_shown(schema)}))}
    if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
        fitted["default"] = to_json(schema["default"])
    return fitted


def _shown(schema: JsonObject) -> set[str]:
    """The keywords that the template shows in full. Inside a parameter it shows no description and no default."""
    match schema:
        case {"type": "string"}:
            return {"type", "enum" if schema.get("enum") else "nullable"}
        case {"type": "array"}:
            return {"type", "nullable", "items"} if schema.get("items") in SCALARS else {"type", "nullable"}
        case {"type": "object", "properties": inner} if all(one.keys() <= _shown(one) for one in inner.values()):
            return {"type", "properties", "required"}
    return {"type"}


def _calls_grammar(chat: Chat, is_free: bool, tag_ids: dict[str, int]) -> list[str]:
    """The ways to write a call. The template puts the recipient before the channel, and the model mostly after it."""
    calls = [(lark.literal(check_name(one)), one.arguments_grammar()) for one in enforced_functions(chat, is_free)]
    if is_free and (names := free_names(chat)):
        calls.append((lark.nested(f"start: NAME\nNAME: {names}"), "TEXT?"))
    to = lark.literal(f" to={NAMESPACE}")
    channel = _grammar_of(CHANNEL + "commentary", tag_ids)
    end = _end_of_header(tag_ids)
    return [f"({to} {name} {channel} | {channel} {to} {name}) {end} {arguments}" for name, arguments in calls]


def _end_of_header(tag_ids: dict[str, int]) -> str:
    return f'(" "? {_grammar_of(CONSTRAIN + "json", tag_ids)} | " json")? {_grammar_of(MESSAGE, tag_ids)}'


def _grammar_of(text: str, tag_ids: dict[str, int]) -> str:
    parts = filter(None, re.split(f"([{MARKS}])", text))
    return " ".join(lark.tag(SPELLINGS[part], tag_ids) if part in SPELLINGS else lark.literal(part) for part in parts)
