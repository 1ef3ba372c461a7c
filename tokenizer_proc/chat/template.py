"""Rendering a chat with the checkpoint's own template, and making up for a template that knows nothing of tools."""

from functools import cached_property
from typing import cast

from transformers import PreTrainedTokenizerFast

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import parse_json
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat.messages import callable_functions, normalize_messages
from vsgl.tokenizer_proc.chat.output_parser import OutputParser
from vsgl.tokenizer_proc.chat.tool_calls_hermes import write_tools_into_messages

# We find out what a template can do by rendering these, and looking at the result.
PROBE_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}
PROBE_ARGUMENTS = '{"oddly"  :  "spaced"}'
PROBE_MESSAGES: list[JsonObject] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": PROBE_ARGUMENTS}}]},
]


class ChatTemplate:
    def __init__(self, hf_tokenizer: PreTrainedTokenizerFast) -> None:
        self._hf_tokenizer = hf_tokenizer

    def render(self, chat: Chat) -> str:
        tools = chat.tools if callable_functions(chat) else []
        if not self._hf_tokenizer.chat_template:
            raise InvalidRequestError("this model has no chat template; send a plain prompt")
        if "chat_template" in chat.template_kwargs:
            raise InvalidRequestError("chat_template_kwargs cannot replace the model's chat_template")
        messages = normalize_messages(chat.messages)
        if tools or any(message.get("tool_calls") for message in messages):
            if not self._shows_tools:
                messages = write_tools_into_messages(messages, tools)
                tools = []
            elif not self._takes_arguments_as_text:
                messages = [_with_parsed_arguments(message) for message in messages]
        return self._apply(messages, {"tools": tools or None, **chat.template_kwargs})

    def parser(self, chat: Chat, prompt: str, has_json_schema: bool) -> OutputParser:
        return OutputParser(chat, prompt, has_json_schema)

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows("probe_tool", PROBE_MESSAGES[:1])

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Text is better where it works: an earlier call keeps the model's own spacing, and so is a cache hit."""
        return self._shows(PROBE_ARGUMENTS, PROBE_MESSAGES)

    def _shows(self, text: str, messages: list[JsonObject]) -> bool:
        try:
            return text in self._apply(messages, {"tools": [PROBE_TOOL]})
        except InvalidRequestError:
            return False

    def _apply(self, messages: list[JsonObject], options: JsonObject) -> str:
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        try:
            return cast(str, self._hf_tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template can raise anything.
            raise InvalidRequestError(f"the chat template refused these messages: {error}") from None


def _with_parsed_arguments(message: JsonObject) -> JsonObject:
    for call in message.get("tool_calls", []):
        function = call["function"]
        if isinstance(function["arguments"], str):
            try:
                function["arguments"] = parse_json(function["arguments"].encode())
            except (ValueError, RecursionError) as error:
                raise InvalidRequestError(f"the arguments of a call of {function['name']!a:.80}: {error}") from None
    return message
