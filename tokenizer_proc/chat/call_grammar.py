"""The grammar of tool calls, in the format that a model's template asks for.

Calls are either forced, or optional among free text. The second kind keeps two promises that the prompt alone cannot:
that a call to a `strict` function follows its schema, and that the model makes no call which `tool_choice` rules out.
"""

from dataclasses import dataclass

from llguidance import regex_to_lark

from vsgl.protocol.calls import Chat
from vsgl.tokenizer_proc.chat import tool_calls_hermes as hermes
from vsgl.tokenizer_proc.chat import tool_calls_llama as llama
from vsgl.tokenizer_proc.chat import tool_calls_mistral as mistral
from vsgl.tokenizer_proc.chat import tool_calls_xml as xml
from vsgl.tokenizer_proc.chat.functions import Function, callable_functions
from vsgl.tokenizer_proc.chat.output_parser import ToolFormat, call_openings
from vsgl.tokenizer_proc.grammars import lark

# Calls that would take more in a model's own notation are forced as JSON. This leaves room for an answer's schema.
MAX_NOTATION_CHARACTERS = lark.MAX_GRAMMAR_CHARACTERS * 9 // 20
ANY_TEXT = "/(?s:.*)/"
ANY_NAME = r"/[^\s\x00-\x1f\x22\x27\\<>\[\]{}]+/"


def restricts_optional_calls(chat: Chat) -> bool:
    """Whether an answer that need not be a call still needs a grammar."""
    return bool(chat.tools) and (chat.tool_choice != "auto" or any(map(_is_strict, chat.tools)))


def enforced_functions(chat: Chat, among_free_text: bool) -> list[Function]:
    """The functions whose calls must follow their schemas. Among free text, only the strict ones must."""
    functions = [one for one in callable_functions(chat).listed.values() if one.strict or not among_free_text]
    # This check comes first. Otherwise a function that is not strict would be loosened until it fits.
    lark.schema_text("tools", {function.name: function.schema for function in functions})
    return functions


def free_names(chat: Chat) -> str:
    """The terminal of the names that may be called with any arguments among free text, or "" if there are none."""
    functions = callable_functions(chat)
    if functions.allows_unlisted:
        strict = (lark.literal(name) for name, one in functions.listed.items() if one.strict)
        return f"{ANY_NAME} & ~({' | '.join(strict)})"
    return " | ".join(lark.literal(name) for name, one in functions.listed.items() if not one.strict)


def allows_several_calls(chat: Chat) -> bool:
    """A named function is called exactly once."""
    names_one = isinstance(chat.tool_choice, dict) and "allowed_tools" not in chat.tool_choice
    return chat.parallel_tool_calls and not names_one


@dataclass(frozen=True)
class CallGrammar:
    chat: Chat
    tool_format: ToolFormat
    tag_ids: dict[str, int]

    def forced(self) -> lark.Piece:
        """One or more calls, and nothing else."""
        functions = enforced_functions(self.chat, among_free_text=False)
        if self.tool_format == "llama":
            return lark.Piece(llama.calls_grammar(functions, beside_json=not self.chat.must_call))
        parallel = allows_several_calls(self.chat)
        call = f"{lark.tag(call_openings(self.tool_format)[0], self.tag_ids)} call"
        separator = {"mistral_list": None, "mistral": ""}.get(self.tool_format, r'"\n"')
        more = f"({separator} {call})*" if parallel and separator is not None else ""
        return lark.Piece(f"{call} {more}", self._call_rules(functions, parallel, has_free_calls=False))

    def optional(self) -> lark.Piece:
        """Any text, in which calls to strict functions follow their schemas and the other allowed calls are free."""
        functions = callable_functions(self.chat)
        strict = enforced_functions(self.chat, among_free_text=True)
        openings = call_openings(self.tool_format)
        text_rule = f"TEXT: {ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(lark.literal, openings))}) {ANY_TEXT})"
        if self.tool_format == "llama":
            calls = f" | {llama.calls_grammar(strict, beside_json=False)}" if strict else ""
            looks_like_a_call = regex_to_lark(llama.call_pattern(strict, any_object=not functions))
            return lark.Piece(f"ANSWER?{calls}", [f"ANSWER: TEXT & ~/(?s:{looks_like_a_call}.*)/", text_rule])
        if not functions:
            return lark.Piece("TEXT?", [text_rule])

        free_name = free_names(self.chat)
        rules = self._call_rules(strict, parallel=True, has_free_calls=bool(free_name))
        rules += [text_rule, f"FREE_NAME: {free_name}" if free_name else ""]
        # llguidance's lexer never backs out of text that it has taken, so a tag that is spelled out is part of that.
        ways = ["TEXT_AND_TAG call"]
        rules.append(f"TEXT_AND_TAG: TEXT {lark.literal(openings[0])}")
        if openings[0] in self.tag_ids:
            ways.append(f"TEXT? {lark.tag(openings[0], self.tag_ids)} call")
        if xml.STRING_RULE in rules:  # Qwen3-Coder often leaves out the opening tag, and still writes the closing one.
            closing = f"(TEXT? {lark.tag(hermes.END_CALL, self.tag_ids)})?" if hermes.END_CALL in self.tag_ids else ""
            ways.append(f"TEXT_AND_FUNCTION xml_call {closing}")
            rules.append(f"TEXT_AND_FUNCTION: TEXT {lark.literal(xml.FUNCTION)}")
        return lark.Piece(f"({' | '.join(ways)})* TEXT?", rules)

    def _call_rules(self, functions: list[Function], parallel: bool, has_free_calls: bool) -> list[str]:
        """The rule `call`, for what follows the opening tag. A free call has any arguments, and a `FREE_NAME`."""
        if self.tool_format == "mistral":
            calls = [(lark.literal(function.name), function.arguments_grammar()) for function in functions]
            calls += [("FREE_NAME", hermes.FREE_ARGUMENTS)] * has_free_calls
            return [f"call: {' | '.join(mistral.named_grammar(*call, self.tag_ids) for call in calls)}"]
        members = {function.name: hermes.members_grammar(function) for function in functions}
        free_members = [hermes.FREE_MEMBERS] * has_free_calls
        rules = [hermes.FREE_RULE] * has_free_calls
        if self.tool_format == "mistral_list":
            return [f"call: {mistral.list_grammar([*members.values(), *free_members], parallel)}", *rules]
        # A call that cannot be enforced as XML is forced as JSON, which the parser reads too.
        as_xml = self._as_xml(functions) if self.tool_format == "xml" else {}
        ways = [f'{one} "}}"' for one in [*(members[name] for name in members if name not in as_xml), *free_members]]
        if self.tool_format == "xml" and (xml_calls := [*as_xml.values(), *[xml.FREE_CALL] * has_free_calls]):
            ways.append(f"{lark.literal(xml.FUNCTION)} xml_call")
            rules += [f"xml_call: {' | '.join(xml_calls)}", xml.STRING_RULE, *[xml.FREE_RULES] * has_free_calls]
        end = lark.tag(hermes.END_CALL, self.tag_ids)
        return [rf'call: "\n" ({" | ".join(ways)}) "\n" {end}', *rules]

    def _as_xml(self, functions: list[Function]) -> dict[str, str]:
        calls = {function.name: call for function in functions if (call := xml.call_grammar(function))}
        return calls if sum(map(len, calls.values())) < MAX_NOTATION_CHARACTERS else {}


def _is_strict(tool: object) -> bool:
    match tool:
        case {"function": {"strict": True}}:
            return True
    return False
