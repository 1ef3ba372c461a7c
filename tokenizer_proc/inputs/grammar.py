"""Structured output: writing a request's regex, JSON schema, grammar or rules for tool calls as one grammar.

The worker follows that grammar, and masks the tokens that it does not allow (`worker_proc/grammar.py`).
"""

from vsgl.protocol.calls import Chat, Generate
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat.call_grammar import restricts_optional_calls
from vsgl.tokenizer_proc.chat.chat_format import Constraint
from vsgl.tokenizer_proc.chat.functions import callable_functions
from vsgl.tokenizer_proc.grammars import lark
from vsgl.tokenizer_proc.grammars.schemas import loosened
from vsgl.tokenizer_proc.tokenizer import Tokenizer

# By default, llguidance itself tokenizes the text that must come next. That fails if the text spells an added token.
OPTIONS = '%llguidance {"no_forcing": true}'
CONSTRAINTS = {"regex": "regex", "json_schema": "a JSON schema", "grammar": "grammar"}  # With their names in errors.


def is_constrained(call: Generate) -> bool:
    chat = call.prompt
    has_call_rules = isinstance(chat, Chat) and (chat.must_call or restricts_optional_calls(chat))
    return has_call_rules or bool(_constraints(call.params))


def write_grammar(params: SamplingParams, chat: Chat | None, prompt: str, tokenizer: Tokenizer) -> str | None:
    """The grammar in Lark, or None if the answer is free."""
    given = _constraints(params)
    # A schema is for the final answer, which comes in a later turn than a forced call.
    if chat and chat.must_call and params.json_schema is None:
        given.append("a forced tool_choice")
    if len(given) > 1:
        raise InvalidRequestError(f"give {given[0]} or {given[1]}, not both")
    if not (constraint := _constraint(params, chat)):
        return None
    output = tokenizer.template.format.grammar(constraint, prompt, tokenizer.tag_ids)
    rules = "\n".join([output.text, *output.rules])
    return f"{OPTIONS}\nstart: {lark.validated('the constraint', rules)}"


def _constraint(params: SamplingParams, chat: Chat | None) -> Constraint | None:
    is_chat = chat is not None
    if params.regex is not None:
        return Constraint(lark.regex(params.regex), None, is_chat)
    if params.grammar is not None:
        return Constraint(lark.grammar(params.grammar), None, is_chat)
    if chat and chat.must_call:
        return Constraint(None, chat, is_chat)
    if params.json_schema is None:
        return Constraint(None, chat, is_chat) if chat and restricts_optional_calls(chat) else None
    calls = chat if chat and callable_functions(chat) else None  # The model may need a tool before it can answer.
    return Constraint(_json_grammar(params.json_schema, params.strict_schema), calls, is_chat)


def _json_grammar(schema: JsonObject, strict: bool) -> str:
    if not strict:
        lark.schema_text("json_schema", schema)  # Otherwise one that is too large would be loosened until it fits.
        schema = loosened(schema, kept=["type"])  # A type that does not exist is a mistake, and is reported.
    return lark.json_schema("json_schema", schema, lenient=not strict)


def _constraints(params: SamplingParams) -> list[str]:
    return [name for field, name in CONSTRAINTS.items() if getattr(params, field) is not None]
