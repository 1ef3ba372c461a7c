"""Structured output: writing a request's regex, JSON schema, grammar or forced tool call as one grammar.

The worker follows that grammar, and masks the tokens that it does not allow (`worker_proc/grammar.py`).
"""

from vsgl.protocol.calls import Chat, Generate
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import SamplingParams
from vsgl.tokenizer_proc import lark
from vsgl.tokenizer_proc.chat import tool_calls_hermes, tool_calls_llama, tool_calls_xml
from vsgl.tokenizer_proc.chat.functions import callable_functions
from vsgl.tokenizer_proc.chat.reasoning import THOUGHT_RULE, thought_grammar
from vsgl.tokenizer_proc.tokenizer import Tokenizer

# By default, llguidance itself tokenizes the text that must come next. That fails if the text spells an added token.
OPTIONS = '%llguidance {"no_forcing": true}'
MAX_XML_CHARACTERS = lark.MAX_GRAMMAR_CHARACTERS * 9 // 20  # A grammar of several calls holds them twice, and more.
CONSTRAINTS = {"regex": "regex", "json_schema": "a JSON schema", "grammar": "grammar"}  # With their names in errors.


def is_constrained(call: Generate) -> bool:
    return (isinstance(call.prompt, Chat) and call.prompt.must_call) or bool(_constraints(call.params))


def write_grammar(params: SamplingParams, chat: Chat | None, prompt: str, tokenizer: Tokenizer) -> str | None:
    """The grammar in Lark, or None if the answer is free."""
    if len(given := _constraints(params)) > 1:
        raise InvalidRequestError(f"give {given[0]} or {given[1]}, not both")
    if chat and chat.must_call:
        answer = _calls(chat, tokenizer)
    elif params.regex is not None:
        answer = lark.regex(params.regex)
    elif params.grammar is not None:
        answer = lark.grammar(params.grammar)
    elif params.json_schema is not None:
        answer = lark.json_schema("json_schema", params.json_schema)
        if chat and callable_functions(chat):  # The schema is for a final answer, and the model may need a tool first.
            answer += f" | {_calls(chat, tokenizer)}"
    else:
        return None
    thought = thought_grammar(prompt, chat is not None, tokenizer.tag_ids)
    rules = lark.validated("the constraint", f"{thought} ({answer})\n{THOUGHT_RULE}\n{tool_calls_xml.STRING_RULE}")
    return f"{OPTIONS}\nstart: {rules}"


def _constraints(params: SamplingParams) -> list[str]:
    return [name for field, name in CONSTRAINTS.items() if getattr(params, field) is not None]


def _calls(chat: Chat, tokenizer: Tokenizer) -> str:
    """The grammar of calls in the format that the model's template asks for."""
    functions = list(callable_functions(chat).values())
    # The size is checked first. Otherwise a function that is not strict would be loosened until it fits.
    lark.schema_text("tools", {function.name: function.schema for function in functions})
    tool_format = tokenizer.template.tool_format
    if tool_format == "llama":
        return tool_calls_llama.calls_grammar(functions, beside_json=not chat.must_call)
    # A named function is called exactly once.
    names_one = isinstance(chat.tool_choice, dict) and "allowed_tools" not in chat.tool_choice
    parallel = chat.parallel_tool_calls and not names_one
    if tool_format == "xml":
        calls = list(map(tool_calls_xml.call_grammar, functions))
        if sum(map(len, calls)) < MAX_XML_CHARACTERS:
            return tool_calls_hermes.blocks_grammar(calls, parallel, tokenizer.tag_ids)
    calls = list(map(tool_calls_hermes.call_grammar, functions))
    return tool_calls_hermes.blocks_grammar(calls, parallel, tokenizer.tag_ids)
