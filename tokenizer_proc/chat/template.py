"""Rendering a chat with its template.

Templates differ in what they can show and in how they want tools called, and nothing declares it. So we find out by
rendering small probes and looking at the result, and then make up for what is missing.
"""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, cast

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerFast

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError, ModelLoadError
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat import history
from vsgl.tokenizer_proc.chat.functions import callable_functions
from vsgl.tokenizer_proc.chat.messages import normalize_messages
from vsgl.tokenizer_proc.chat.output_parser import OutputParser
from vsgl.tokenizer_proc.chat.tool_calls_hermes import CALL
from vsgl.tokenizer_proc.chat.tool_calls_xml import FUNCTION, PARAMETER
from vsgl.tokenizer_proc.chat.tool_prompt import write_tools_into_messages

ToolFormat = Literal["hermes", "xml", "llama"]

PROBE_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}
QUESTION = {"role": "user", "content": "probe_question"}
ANSWER = {"role": "assistant", "content": "probe_answer"}
SYSTEM = {"role": "system", "content": "probe_system"}
NOTE = {"role": "system", "content": "probe_note"}
LLAMA_CALL = re.compile(r'\{\s*"name":[^,{}]+,\s*"parameters":')


class ChatTemplate:
    def __init__(self, hf_tokenizer: PreTrainedTokenizerFast, file: str | None = None) -> None:
        """The template in `file`, if one is given, replaces the tokenizer's own."""
        self._hf_tokenizer = hf_tokenizer
        if file is not None:
            self._load(file)

    def render(self, chat: Chat) -> str:
        tools = chat.tools if callable_functions(chat) else []
        if not self._hf_tokenizer.chat_template:
            raise InvalidRequestError(
                "this model has no chat template; send a plain prompt, or start the server with --chat-template"
            )
        if "chat_template" in chat.template_kwargs:
            raise InvalidRequestError("chat_template_kwargs cannot replace the model's chat_template")
        messages = self._place_system_messages(normalize_messages(chat.messages))
        if tools or any(message.get("tool_calls") for message in messages):
            if self._shows_tools:
                messages = self._fit_calls(messages)
            else:
                messages = self._fit_user_runs(write_tools_into_messages(messages, tools))
                tools = []
        options = {"tools": tools or None, **chat.template_kwargs}
        if "reasoning_effort" in options:  # Each template knows its own few efforts, and may raise on the others.
            for effort in (options.pop("reasoning_effort"), "medium"):
                with suppress(InvalidRequestError):
                    return self._apply(messages, options | {"reasoning_effort": effort})
        return self._apply(messages, options)

    def parser(self, chat: Chat, prompt: str, has_json_schema: bool) -> OutputParser:
        return OutputParser(chat, prompt, has_json_schema, bool(chat.tools) and self.tool_format == "llama")

    @cached_property
    def tool_format(self) -> ToolFormat:
        """The format of the template's instructions and of the calls that it writes. Our own prompt asks for Hermes."""
        text = self._probe([QUESTION]) + self._probe([QUESTION, _calling({"probe_key": 1})])
        if not self._shows_tools:
            return "hermes"
        if FUNCTION in text and PARAMETER in text:
            return "xml"
        return "llama" if CALL not in text and LLAMA_CALL.search(text) else "hermes"

    def _place_system_messages(self, messages: list[JsonObject]) -> list[JsonObject]:
        """Late system messages stay where they are. Moved to the top, each would change all of the prompt after it."""
        if not any(message["role"] == "system" for message in messages[1:]):
            return messages
        if not self._shows_several_system_messages:
            messages = history.merge_leading_system(messages)
        if not self._shows_late_system_messages:
            messages = self._fit_user_runs(history.late_system_as_user(messages))
        return messages

    def _fit_user_runs(self, messages: list[JsonObject]) -> list[JsonObject]:
        return messages if self._shows_user_runs else history.merge_user_runs(messages)

    def _fit_calls(self, messages: list[JsonObject]) -> list[JsonObject]:
        if not self._takes_arguments_as_text:
            messages = [history.with_parsed_arguments(message) for message in messages]
        return messages if self._shows_several_calls else history.one_call_a_message(messages)

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self._probe([QUESTION])

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Text is better where it works: an earlier call keeps the model's own spacing, and so is a cache hit."""
        arguments = '{"oddly"  :  "spaced"}'
        return arguments in self._probe([QUESTION, _calling(arguments)])

    @cached_property
    def _shows_several_calls(self) -> bool:
        arguments: str | JsonObject = "{}" if self._takes_arguments_as_text else {}
        return "probe_call_1" in self._probe([QUESTION, _calling(arguments, count=2)])

    @cached_property
    def _shows_several_system_messages(self) -> bool:
        text = self._probe([SYSTEM, NOTE, QUESTION])
        # With tools, Llama 3's template takes the second message for the user's, whatever its role.
        is_mistaken = text == self._probe([SYSTEM, NOTE | {"role": "user"}, QUESTION])
        return _in_order(text, SYSTEM, NOTE) and not is_mistaken

    @cached_property
    def _shows_late_system_messages(self) -> bool:
        return _in_order(self._probe([QUESTION, ANSWER, NOTE]), ANSWER, NOTE)

    @cached_property
    def _shows_user_runs(self) -> bool:
        return _in_order(self._probe([QUESTION, NOTE | {"role": "user"}]), QUESTION, NOTE)

    def _probe(self, messages: list[JsonObject]) -> str:
        """What the template makes of these messages and one tool, or "" if it refuses them."""
        try:
            return self._apply(messages, {"tools": [PROBE_TOOL]})
        except InvalidRequestError:
            return ""

    def _apply(self, messages: list[JsonObject], options: JsonObject) -> str:
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        try:
            return history.remove_disguises(cast(str, self._hf_tokenizer.apply_chat_template(messages, **options)))
        except Exception as error:  # A template can raise anything.
            raise InvalidRequestError(f"the chat template refused these messages: {error}") from None

    def _load(self, file: str) -> None:
        try:
            text = Path(file).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError, RuntimeError) as error:
            raise ModelLoadError(f"cannot read --chat-template {file!r:.200}: {error!s:.300}") from None
        if not text.strip():
            raise ModelLoadError(f"--chat-template {file} is empty; give a file that holds a Jinja template")
        self._hf_tokenizer.chat_template = text
        try:
            self._hf_tokenizer.apply_chat_template([QUESTION], tokenize=False)
        except TemplateSyntaxError as error:
            raise ModelLoadError(f"--chat-template {file} is not Jinja, at line {error.lineno}: {error}") from None
        except Exception:  # A sound template may refuse this chat, for example since it has no system message.
            pass


def _calling(arguments: str | JsonObject, count: int = 1) -> JsonObject:
    calls = [
        # Mistral's templates want an id of nine characters.
        {"id": f"{index:09}", "type": "function", "function": {"name": f"probe_call_{index}", "arguments": arguments}}
        for index in range(count)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _in_order(text: str, first: JsonObject, second: JsonObject) -> bool:
    return second["content"] in text.partition(first["content"])[2]
