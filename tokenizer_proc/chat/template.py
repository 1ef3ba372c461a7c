"""Rendering a chat with its template.

Templates differ in what they can show and in how they want tools called, and nothing declares it. So we find out by
rendering small probes and looking at the result, and then make up for what is missing.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import cast

from transformers import PreTrainedTokenizerFast

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError, ModelLoadError
from vsgl.protocol.validation import JsonObject
from vsgl.tokenizer_proc.chat import history, tool_results
from vsgl.tokenizer_proc.chat import tool_calls_mistral as mistral
from vsgl.tokenizer_proc.chat.chat_format import ChatFormat, Parser
from vsgl.tokenizer_proc.chat.format_gemma import GemmaFormat
from vsgl.tokenizer_proc.chat.format_harmony import HarmonyFormat
from vsgl.tokenizer_proc.chat.format_tagged import TaggedFormat
from vsgl.tokenizer_proc.chat.functions import callable_functions, shown_tools
from vsgl.tokenizer_proc.chat.image_parts import BLIND, Sight, restore_marks, with_parts
from vsgl.tokenizer_proc.chat.messages import normalize_messages
from vsgl.tokenizer_proc.chat.output_parser import ToolFormat
from vsgl.tokenizer_proc.chat.step_limit import TooManyStepsError, limited_steps
from vsgl.tokenizer_proc.chat.tool_calls_hermes import CALL
from vsgl.tokenizer_proc.chat.tool_calls_xml import FUNCTION, PARAMETER
from vsgl.tokenizer_proc.chat.tool_prompt import write_tools_into_messages
from vsgl.tokenizer_proc.special_tokens import SpecialTokens, unescape

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
PROBE_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}
QUESTION = {"role": "user", "content": "probe_question"}
ANSWER = {"role": "assistant", "content": "probe_answer"}
SYSTEM = {"role": "system", "content": "probe_system"}
NOTE = {"role": "system", "content": "probe_note"}
LLAMA_CALL = re.compile(r'\{\s*"name":[^,{}]+,\s*"parameters":')


class ChatTemplate:
    def __init__(self, hf_tokenizer: PreTrainedTokenizerFast, sight: Sight = BLIND) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._sight = sight
        backend = hf_tokenizer.backend_tokenizer
        spelling = None if sight.image_token_id is None else backend.id_to_token(sight.image_token_id)
        self.placeholder: str = spelling or "the image token"
        self.format = self._find_format()
        reserved = map(backend.token_to_id, (*self.format.marks.values(), *self.format.boundaries))
        self.special_tokens = SpecialTokens(backend, reserved_ids={sight.image_token_id, *reserved})

    def check(self, name: str) -> None:
        """Refuse a template that would lose the user's words. An error calls it `name`."""
        problem = "it does not render the user's message"
        # A sound template may refuse some chats, such as one with no system message.
        for messages in ([QUESTION], [SYSTEM, QUESTION]):
            for tools in (None, [PROBE_TOOL]):
                try:
                    if QUESTION["content"] in self._apply(messages, {"tools": tools}):
                        return
                except InvalidRequestError as error:
                    problem = str(error.__cause__)
        raise ModelLoadError(f"{name} is not a Jinja chat template: {problem:.300}")

    def render(self, chat: Chat) -> str:
        """The prompt, with the client's text escaped and each image as a mark. `special_tokens` gives its ids."""
        callable_functions(chat)  # This refuses tools of the wrong shape.
        if not self._hf_tokenizer.chat_template:
            raise InvalidRequestError(
                "this model has no chat template; send a plain prompt, or start the server with --chat-template"
            )
        if "chat_template" in chat.template_kwargs:
            raise InvalidRequestError("chat_template_kwargs cannot replace the model's chat_template")
        messages = tool_results.in_order_of_calls(normalize_messages(chat.messages, self._sight))
        try:
            messages, tools, options = self.special_tokens.escape([messages, shown_tools(chat), chat.template_kwargs])
            return self._render_or_add_question(messages, tools, self._with_known_effort(options))
        except RecursionError:
            raise InvalidRequestError("the messages or the tools are nested too deeply") from None

    def parser(self, chat: Chat, prompt: str, has_json_schema: bool) -> Parser:
        return self.format.parser(chat, prompt, has_json_schema)

    def _find_format(self) -> ChatFormat:
        """A format of special tokens needs a tokenizer that has them, and a template that writes them."""
        token_to_id = self._hf_tokenizer.backend_tokenizer.token_to_id
        for candidate in (HarmonyFormat(), GemmaFormat()):
            has_tokens = None not in map(token_to_id, (*candidate.tags, *candidate.boundaries))
            if has_tokens and candidate.signature in self._probe([QUESTION], tools=None):
                return candidate
        return TaggedFormat(lambda: self.tool_format)

    @cached_property
    def tool_format(self) -> ToolFormat:
        """The format of the template's instructions and of the calls that it writes. Our own prompt asks for Hermes."""
        text = self._probe([QUESTION]) + self._probe([QUESTION, _calling({"probe_key": 1})])
        if not self._shows_tools:
            return "hermes"
        if mistral.CALLS in text:
            return "mistral" if mistral.ARGUMENTS in text else "mistral_list"
        if FUNCTION in text and PARAMETER in text:
            return "xml"
        return "llama" if CALL not in text and LLAMA_CALL.search(text) else "hermes"

    def _render_or_add_question(self, messages: list[JsonObject], tools: list[JsonObject], options: JsonObject) -> str:
        try:
            return self._render(messages, tools, options)
        except InvalidRequestError as error:
            if not isinstance(error.__cause__, TooManyStepsError):
                with suppress(InvalidRequestError):
                    return self._render(history.with_opening_question(messages), tools, options)
            raise

    def _render(self, messages: list[JsonObject], tools: list[JsonObject], options: JsonObject) -> str:
        messages = self._place_system_messages(messages)
        if tools or any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            if self._shows_tools:
                messages = self._fit_calls(messages)
            else:
                messages = self._fit_user_runs(write_tools_into_messages(messages, tools))
                tools = []
        if messages[0]["role"] == "system" and not self._shows_system_message:
            messages = self._fit_user_runs([messages[0] | {"role": "user"}, *messages[1:]])
        return self.format.render(messages, {"tools": tools or None, **options}, self._apply)

    def _with_known_effort(self, options: JsonObject) -> JsonObject:
        """Each template knows its own few efforts, and may raise on the others. One that knows none gets none."""
        if options.get("reasoning_effort") not in ("none", *EFFORTS):
            return options
        others = {key: value for key, value in options.items() if key != "reasoning_effort"}
        probing = others | {"continue_final_message": False}
        for effort in _nearest_efforts(options["reasoning_effort"]):
            if self._probe([QUESTION], **probing, reasoning_effort=effort):
                return others | {"reasoning_effort": effort}
        return others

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
            messages = [history.with_parsed_arguments(message, self.special_tokens.escape) for message in messages]
        if self.tool_format in ("mistral", "mistral_list"):
            messages = tool_results.with_short_ids(messages)
        return messages if self._shows_several_calls else history.one_call_a_message(messages)

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self._probe([QUESTION])

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Text is better where it works: an earlier call keeps the model's own spacing, and so is a cache hit."""
        arguments = '{"oddly"  :  "spaced"}'
        text = self._probe([QUESTION, _calling(arguments)])
        return arguments in text and f"{{{arguments}}}" not in text  # Gemma's takes text for what is inside the braces.

    @cached_property
    def _shows_several_calls(self) -> bool:
        arguments: str | JsonObject = "{}" if self._takes_arguments_as_text else {}
        return "probe_call_1" in self._probe([QUESTION, _calling(arguments, count=2)])

    @cached_property
    def _shows_system_message(self) -> bool:
        alone = self._probe([QUESTION], tools=None)  # If it refuses even that, the other probe proves nothing.
        return not alone or SYSTEM["content"] in self._probe([SYSTEM, QUESTION], tools=None)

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

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some templates of models that can see write nothing for a content that is a plain text."""

        def shows(question: JsonObject) -> bool:
            with suppress(InvalidRequestError):
                return QUESTION["content"] in self._run([question], {})
            return False

        return not shows(QUESTION) and shows(with_parts(QUESTION, even_for_text=True))

    def _probe(self, messages: list[JsonObject], /, **options: object) -> str:
        """What the template makes of these messages and one tool, or "" if it refuses them."""
        try:
            return self._apply(messages, {"tools": [PROBE_TOOL], **options})
        except InvalidRequestError:
            return ""

    def _apply(self, messages: list[JsonObject], options: JsonObject) -> str:
        if not self._sight.sees and not self._takes_only_parts:
            return self._run(messages, options)
        prompt = self._run([with_parts(message, self._takes_only_parts) for message in messages], options)
        return restore_marks(prompt, messages, self.placeholder)

    def _run(self, messages: list[JsonObject], options: JsonObject) -> str:
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        try:
            with limited_steps(self._hf_tokenizer.get_chat_template(tools=options.get("tools"))):
                prompt = self._hf_tokenizer.apply_chat_template(messages, **options)
            return history.remove_disguises(cast(str, prompt))
        except Exception as error:  # A template can raise anything.
            raise InvalidRequestError(f"the chat template refused these messages: {unescape(str(error))}") from error


def _nearest_efforts(effort: str) -> Iterator[str]:
    """The effort, then those that are further from medium on its side, and then the others from the nearest on."""
    yield effort
    place = EFFORTS.index(effort) if effort in EFFORTS else 0
    lower = EFFORTS[:place][::-1]
    higher = EFFORTS[place:]
    yield from (*lower, *higher) if place < EFFORTS.index("medium") else (*higher, *lower)


def _calling(arguments: str | JsonObject, count: int = 1) -> JsonObject:
    calls = [
        # Mistral's templates want an id of nine characters.
        {"id": f"{index:09}", "type": "function", "function": {"name": f"probe_call_{index}", "arguments": arguments}}
        for index in range(count)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _in_order(text: str, first: JsonObject, second: JsonObject) -> bool:
    return second["content"] in text.partition(first["content"])[2]
