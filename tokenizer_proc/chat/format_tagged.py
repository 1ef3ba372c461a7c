"""The format of most models: a thought between `<think>` tags, and then text with calls in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from vsgl.protocol.calls import Chat
from vsgl.protocol.messages import ThinkingBudget
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat import reasoning
from vsgl.tokenizer_proc.chat.call_grammar import CallGrammar
from vsgl.tokenizer_proc.chat.chat_format import Constraint, Encode, Render
from vsgl.tokenizer_proc.chat.output_parser import TAGS, OutputParser, ToolFormat
from vsgl.tokenizer_proc.chat.reasoning import END_THINK, THINK, THOUGHT_RULE, opens_thought, thought_grammar
from vsgl.tokenizer_proc.grammars import lark


@dataclass(frozen=True)
class TaggedFormat:
    tool_format: Callable[[], ToolFormat]  # Finding it takes several probes, so that waits for a chat with tools.
    tags: Sequence[str] = TAGS
    marks: Mapping[str, str] = field(default_factory=dict)
    boundaries: Sequence[str] = ()
    stops: Sequence[str] = ()

    def render(self, messages: list[JsonObject], options: JsonObject, run: Render) -> str:
        return run(messages, options)

    def outer_turn_ends(self, ids: list[int], encode: Encode) -> tuple[int, ...]:
        return ()

    def parser(self, chat: Chat, prompt: str, has_json_schema: bool) -> OutputParser:
        return OutputParser(chat, prompt, has_json_schema, self.tool_format() if chat.tools else "hermes")

    def answer_finder(self, chat: Chat, prompt: str) -> reasoning.AnswerAfterThought:
        return reasoning.AnswerAfterThought(prompt)

    def grammar(self, constraint: Constraint, prompt: str, tag_ids: dict[str, int]) -> lark.Piece:
        ways = [] if constraint.answer is None else [constraint.answer]
        rules = [THOUGHT_RULE]
        if chat := constraint.calls:
            grammar = CallGrammar(chat, self.tool_format(), tag_ids)
            calls = grammar.forced() if chat.must_call or ways else grammar.optional()
            ways.append(calls.text)
            rules += calls.rules
        return lark.Piece(f"{thought_grammar(prompt, constraint.is_chat, tag_ids)} ({' | '.join(ways)})", rules)

    def thinking_budget(self, tokens: int, prompt: str, may_call: bool, encode: Encode) -> ThinkingBudget:
        before = encode("\n") if tokens else []  # This counts as a part of the thought.
        closing = (*before, *encode(f"{END_THINK}\n\n"))
        return ThinkingBudget(tokens - len(before), closing, opens_thought(prompt), (THINK, END_THINK))
