"""Structured output: writing a request's regex, JSON schema or forced tool call as one grammar.

The worker follows that grammar, and masks the tokens that it does not allow (`worker_proc/grammar.py`).
"""

from vsgl.protocol.calls import Chat, Generate
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import SamplingParams
from vsgl.tokenizer_proc import lark
from vsgl.tokenizer_proc.chat.messages import callable_functions
from vsgl.tokenizer_proc.chat.reasoning import THOUGHT_RULE, thought_grammar
from vsgl.tokenizer_proc.chat.tool_calls_hermes import calls_grammar
from vsgl.tokenizer_proc.tokenizer import Tokenizer

# By default, llguidance itself tokenizes the text that must come next. That fails if the text spells an added token.
OPTIONS = '%llguidance {"no_forcing": true}'


def is_constrained(call: Generate) -> bool:
    must_call = isinstance(call.prompt, Chat) and call.prompt.must_call
    return must_call or call.params.regex is not None or call.params.json_schema is not None


def write_grammar(params: SamplingParams, chat: Chat | None, prompt: str, tokenizer: Tokenizer) -> str | None:
    """The grammar in Lark, or None if the answer is free."""
    tag_ids = tokenizer.tag_ids
    if params.regex is not None and params.json_schema is not None:
        raise InvalidRequestError("give regex or a JSON schema, not both")
    if chat and chat.must_call:
        answer = _calls(chat, tag_ids)
    elif params.regex is not None:
        answer = lark.regex(params.regex)
    elif params.json_schema is not None:
        answer = lark.json_schema("json_schema", params.json_schema)
        if chat and callable_functions(chat):  # The schema is for a final answer, and the model may need a tool first.
            answer += f" | {_calls(chat, tag_ids)}"
    else:
        return None
    thought = thought_grammar(prompt, chat is not None, tag_ids)
    rules = lark.validated("the constraint", f"{thought} ({answer})\n{THOUGHT_RULE}")
    return f"{OPTIONS}\nstart: {rules}"


def _calls(chat: Chat, tag_ids: dict[str, int]) -> str:
    names_one_function = not isinstance(chat.tool_choice, str)  # A named function is called exactly once.
    return calls_grammar(callable_functions(chat), chat.parallel_tool_calls and not names_one_function, tag_ids)
