"""A request to `/api/chat` or `/api/generate` as a prompt and its `SamplingParams`."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from vsgl.api.fields.answer_fields import one_value
from vsgl.api.fields.images import inline_image_part
from vsgl.api.fields.sampling import TemplateBody, sampling_params
from vsgl.api.http.bodies import Body
from vsgl.api.models import Offer
from vsgl.api.ollama.context import read_context
from vsgl.api.ollama.schemas import close_objects
from vsgl.checkpoint.stores.ollama import REPEAT_LAST_N
from vsgl.client.client import Prompt
from vsgl.protocol.calls import Chat, Infill
from vsgl.protocol.durations import Duration
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import MAX_LOGPROBS, SamplingDefaults, SamplingParams
from vsgl.protocol.validation import JsonObject, JsonObjects, abbreviate

BARE_TEMPLATE = "{{.Prompt}}"  # Clients send this Go template, with or without spaces, to mean `raw`.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Images = Annotated[list[str], Field(fail_fast=True)]


class OllamaBody(TemplateBody):
    stream: bool = True
    keep_alive: Duration | None = None
    options: JsonObject = Field(default={})
    format: Any = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    @field_validator("format")
    @classmethod
    def _json_or_a_schema(cls, value: Any) -> Any:
        if value not in ("", "json") and not isinstance(value, dict):
            raise ValueError(f'it must be "json" or a JSON schema; got {abbreviate(value)}')
        return value

    @classmethod
    def lift_options(cls, fields: JsonObject) -> JsonObject:
        """Front ends put a user's settings into `options` whatever they are, so the body's own fields may be there."""
        if not isinstance(options := fields.get("options"), dict):
            return fields
        own = cls.model_fields.keys() - {"options", "stream"}
        lifted = {name: value for name, value in options.items() if name in own and fields.get(name) is None}
        rest = {name: value for name, value in options.items() if name not in lifted}
        limit = {} if options.get("num_predict") is None else {"num_predict": None}  # Ollama reads only that one.
        return fields | lifted | limit | {"options": rest}

    def params(self, fields: JsonObject, offer: Offer) -> SamplingParams:
        """The shared reader knows `options` and Ollama's names. A few values mean something else to Ollama."""
        options = dict(self.options)
        if options.get("num_predict") in (0, -2):
            options["num_predict"] = -1
        if isinstance(options.get("stop"), list):  # A front end's empty text box becomes an empty stop string.
            options["stop"] = [stop for stop in options["stop"] if stop != ""]
        defaults = offer.config.sampling_defaults or SamplingDefaults()
        if defaults.repeat_last_n is None and one_value(fields, "repeat_last_n") is None:
            options["repeat_last_n"] = REPEAT_LAST_N
        if isinstance(self.format, dict):  # It is the very object that `fields` has.
            close_objects(self.format)
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return sampling_params(fields | {"options": options}, self, offer.max_tokens(), {}, logprobs=logprobs)


class CalledFunction(Body):
    name: str
    arguments: JsonObject | str = Field(default={})


class ToolCall(Body):
    id: str | None = None
    function: CalledFunction

    def as_openai(self) -> JsonObject:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        call = {"type": "function", "function": {"name": self.function.name, "arguments": text}}
        return {"id": self.id, **call} if self.id else call


class Message(Body):
    role: str
    content: str = ""  # Ollama's own client leaves out one that is empty.
    thinking: str = ""
    images: Images = Field(default=[])
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_name: str = ""
    name: str = ""
    tool_call_id: str = ""

    def as_openai(self) -> JsonObject:
        """As at Ollama, a message's images come before its text."""
        text = [{"type": "text", "text": self.content}] if self.content else []
        parts = [*map(inline_image_part, self.images), *text]
        optional = {
            "reasoning_content": self.thinking,
            "tool_calls": [call.as_openai() for call in self.tool_calls],
            "name": self.tool_name or self.name,
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role.lower(), "content": parts if self.images else self.content}
        return message | {key: value for key, value in optional.items() if value}


class ChatBody(OllamaBody):
    messages: list[Message] = Field(default=[], fail_fast=True)
    system: str = ""  # Open WebUI may send this beside the messages.
    tools: JsonObjects = Field(default=[])
    tool_choice: Any = "auto"  # Ollama lacks this and the next, but clients that serve several APIs send them.
    parallel_tool_calls: bool = True

    def chat(self) -> Chat | None:
        """A request with no messages only loads or unloads the model."""
        if not self.messages:
            return None
        messages = self._history()
        kwargs = self.template_kwargs()
        last = messages[-1] if messages else {"role": None}
        if last["role"] == "assistant" and "tool_calls" not in last:
            if last["content"]:  # The answer goes on from there.
                kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
            else:  # Front ends send the empty bubble that they are about to fill.
                messages.pop()
        return Chat(messages, kwargs, self.tools, self.tool_choice, self.parallel_tool_calls, self.fallback_kwargs())

    def _history(self) -> list[JsonObject]:
        """Continue sends a thought as a message of its own, before the answer that it belongs to."""
        is_said = any(one.role.lower() == "system" and self.system in one.content for one in self.messages)
        messages = [{"role": "system", "content": self.system}] if self.system and not is_said else []
        thought = ""
        for message in self.messages:
            if message.role.lower() == "thinking":
                thought += message.content
                continue
            own = {"reasoning_content": thought} if thought and message.role.lower() == "assistant" else {}
            messages.append(own | message.as_openai())
            thought = ""
        return messages


class GenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: list[int] = Field(default=[], fail_fast=True)
    raw: bool = False
    images: Images = Field(default=[])

    @field_validator("template")
    @classmethod
    def _only_the_bare_one(cls, template: str) -> str:
        if template and template.replace(" ", "") != BARE_TEMPLATE:
            raise ValueError("vsgl runs no Go templates; write the whole prompt and set raw, or use --chat-template")
        return template

    def to_prompt(self) -> Prompt | None:
        """A request with no prompt only loads or unloads the model."""
        if not (self.prompt or self.suffix or self.images):
            return None
        given = [name for name in ("suffix", "raw", "template", "system", "context", "images") if getattr(self, name)]
        if self.suffix:
            _refuse_others(given, allowed=("suffix",))
            return Infill(self.prompt, self.suffix)
        if self.raw or self.template:
            _refuse_others(given, allowed=("raw", "template"))
            return self.prompt
        messages = read_context(self.context)
        if self.system:
            messages = [
                {"role": "system", "content": self.system},
                *(one for one in messages if one["role"] != "system"),
            ]
        messages.append(Message(role="user", content=self.prompt, images=self.images).as_openai())
        return Chat(messages, self.template_kwargs(), fallback_kwargs=self.fallback_kwargs())

    @property
    def is_bare(self) -> bool:
        """Whether it has nothing that needs a chat template."""
        return not (self.system or self.context or self.images)


def _refuse_others(given: list[str], allowed: tuple[str, ...]) -> None:
    if others := [name for name in given if name not in allowed]:
        raise InvalidRequestError(f"{given[0]} cannot be used with {others[0]}; leave one of them out")
