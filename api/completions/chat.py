"""The encoder of `/v1/chat/completions`. It writes a chat's typed events as OpenAI's messages and deltas."""

from typing import Any, Literal

from pydantic import Field

from vsgl.api.completions.logprobs import chat_logprobs
from vsgl.api.fields.answer_fields import one_value
from vsgl.api.fields.foreign import refuse_only_hosted
from vsgl.api.fields.sampling import TemplateBody, Verbosity, sampling_params, verbosity_messages
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.outputs import CompletionOutput, Finish, RequestOutput
from vsgl.protocol.params import MAX_LOGPROBS
from vsgl.protocol.validation import JsonObject, JsonObjects

EMPTY_MESSAGE = {"role": "assistant", "content": ""}
NOT_HOSTED = (None, "function", "custom")  # The engine refuses any of these that it cannot read.


class ChatBody(TemplateBody):
    messages: JsonObjects
    tools: JsonObjects = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    verbosity: Verbosity = "medium"
    n: Any = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: Literal[False] = False  # A template writes its own.
    functions: Any = None

    def chat(self) -> Chat:
        if self.functions:
            raise InvalidRequestError("functions is OpenAI's older form; use tools")
        template_kwargs = {
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
            **self.template_kwargs(),
        }
        messages = verbosity_messages(self.verbosity) + self.messages
        tools = [tool for tool in self.tools if tool.get("type") in NOT_HOSTED]
        refuse_only_hosted([tool["type"] for tool in self.tools if tool.get("type") not in NOT_HOSTED], tools)
        return Chat(
            messages,
            template_kwargs,
            tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            fallback_kwargs=self.fallback_kwargs(),
        )


class ChatEncoder:
    id_prefix = "chatcmpl"

    def __init__(self, fields: JsonObject, max_tokens: int) -> None:
        body = ChatBody(**fields)
        self.body = body
        self.object = "chat.completion.chunk" if body.stream else "chat.completion"
        logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        self.params = sampling_params(fields, body, max_tokens, {}, n=one_value(fields, "n"), logprobs=logprobs)
        self.prompts = [body.chat()]
        self.started: set[int] = set()  # The choices whose first chunk has been written.

    def echoed_values(self, first: RequestOutput) -> int:
        return 0

    def choices(self, index: int, first: RequestOutput, piece: CompletionOutput) -> list[JsonObject]:
        message = self._message(piece)
        choice = {
            "index": index,
            "token_ids": piece.token_ids,
            "logprobs": None if piece.logprobs is None else chat_logprobs(piece.logprobs),
            "finish_reason": next((event.reason for event in piece.events if isinstance(event, Finish)), None),
        }
        if not self.body.stream:
            return [choice | {"message": EMPTY_MESSAGE | message}]
        if index in self.started:
            return [choice | {"delta": message}]
        self.started.add(index)
        # The role has a chunk of its own, since OpenAI's client counts the logprobs of a first chunk twice.
        role = {"index": index, "delta": EMPTY_MESSAGE, "logprobs": None, "finish_reason": None}
        return [role, choice | {"delta": message}]

    def _message(self, piece: CompletionOutput) -> JsonObject:
        """A whole choice's message, or in a stream a delta."""
        whole = not self.body.stream
        calls = piece.tool_calls
        message: JsonObject = {}
        if piece.reasoning or whole:  # Some clients know the thought by one name, and some by the other.
            message["reasoning_content"] = message["reasoning"] = piece.reasoning or None
        if piece.content or (calls and whole):
            message["content"] = piece.content or None
        if calls:
            whole_calls = ({key: call[key] for key in ("id", "type", "function")} for call in calls)
            message["tool_calls"] = list(whole_calls) if whole else calls
        return message
