"""A request to OpenAI's `/v1/responses` as a `Chat`. The server keeps nothing, so each one brings its whole history."""

import json
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field, field_validator

from vsgl.api.fields import foreign
from vsgl.api.fields.images import image_part
from vsgl.api.fields.sampling import TemplateBody, Verbosity, verbosity_messages
from vsgl.api.http.bodies import Body
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import Limit
from vsgl.protocol.validation import JsonObject, JsonObjects, abbreviate

STATELESS = "this server stores nothing, so send the whole conversation in input"
# Some clients send a thought back only in `encrypted_content`. Ours is the plain text after this mark.
THOUGHT_MARK = "vsgl:"
# A custom tool takes free text. The model sees it as a function of one string.
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
NO_PARAMETERS = {"type": "object", "properties": {}}
SEARCH = "tool_search"  # The client's search for deferred tools has no name of its own.
LOGPROBS = "message.output_text.logprobs"


@dataclass(frozen=True)
class Tool:
    """One of the request's tools that the model can call."""

    namespace: str | None
    name: str
    kind: Literal["function", "custom", "tool_search"] = "function"
    definition: JsonObject = field(default_factory=dict)
    is_deferred: bool = False


class TextOptions(Body):
    format: JsonObject = Field(default={"type": "text"})
    verbosity: Verbosity = "medium"


class ResponsesBody(TemplateBody):
    input: JsonObjects = Field(default=[])
    instructions: str | None = None
    tools: JsonObjects = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    max_output_tokens: Limit | None = None
    include: list[str] = Field(default=[], fail_fast=True)
    metadata: dict[str, str] = Field(default={})
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_message(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("previous_response_id", "conversation", "prompt")
    @classmethod
    def _refuse_stored_state(cls, value: Any) -> None:
        if value:
            raise ValueError(STATELESS)

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, value: list[str]) -> list[str]:
        if LOGPROBS in value:
            raise ValueError(f"{LOGPROBS} is not available here; ask /v1/chat/completions for logprobs")
        return value

    def callable_tools(self) -> dict[str, Tool]:
        """The tools by the names that the model sees. A namespace's name goes in front of those of its tools."""
        opening = self._opening_items()
        at_top = [self.tools, *(item.get("tools") for item in opening if _adds_tools(item))]
        tools = dict(pair for listed in at_top for pair in _flatten(listed, None))
        foreign.refuse_only_hosted([tool.get("type") for tool in self.tools if _is_hosted(tool)], tools)
        if not any(tool.kind == SEARCH for tool in tools.values()):  # Then nothing could find a deferred tool.
            tools = {name: replace(tool, is_deferred=False) for name, tool in tools.items()}
        # With no tools at all, as when Codex compacts its history, the answer is meant to be text.
        for item in filter(_adds_tools, self.input[len(opening) :] if tools else []):
            for name, tool in _flatten(item.get("tools"), None):
                tools.setdefault(name, replace(tool, is_deferred=True))
        return tools

    def chat(self, tools: dict[str, Tool]) -> Chat:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        opening = len(self._opening_items())
        for index, item in enumerate(self.input):
            if index >= opening or not _adds_tools(item):
                _add_item(messages, item, f"input[{index}]")
        if not messages:
            raise InvalidRequestError("input is empty")
        return Chat(
            verbosity_messages(self.text.verbosity) + messages,
            self.template_kwargs(),
            [_function(name, tool) | {"defer_loading": tool.is_deferred} for name, tool in tools.items()],
            tool_choice=_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            fallback_kwargs=self.fallback_kwargs(),
        )

    def _opening_items(self) -> list[JsonObject]:
        """The items before the model's first. Tools that they add stand at the top, and later ones in their place."""
        return list(takewhile(lambda item: item.get("role") not in (None, "assistant") or _is_added(item), self.input))


def _is_added(item: JsonObject) -> bool:
    return item.get("type") == "additional_tools"


def _adds_tools(item: JsonObject) -> bool:
    return _is_added(item) or item.get("type") == "tool_search_output"


def _is_hosted(tool: JsonObject) -> bool:
    is_clients_search = tool.get("type") == SEARCH and tool.get("execution") == "client"
    return tool.get("type") not in ("function", "custom", "namespace") and not is_clients_search


def _flatten(tools: Any, namespace: str | None) -> list[tuple[str, Tool]]:
    found = []
    for tool in tools if isinstance(tools, list) else [tools]:
        match tool:
            case {"type": str()} if _is_hosted(tool):
                pass
            case {"type": "function" | "custom" as kind, "name": str(name)} if name:
                own = Tool(namespace, name, kind, tool, bool(tool.get("defer_loading")))
                found.append((_full_name(namespace, name), own))
            case {"type": "tool_search" as kind}:
                found.append((SEARCH, Tool(None, SEARCH, kind, tool)))
            case {"type": "namespace", "name": str(name), "tools": list(inner)} if not namespace:
                found += _flatten(inner, name)
            case _:
                raise InvalidRequestError(
                    f'a tool must be {{"type": "function", "name": ..., "parameters": ...}}, got {abbreviate(tool)}'
                )
    return found


def _full_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _function(name: str, tool: Tool) -> JsonObject:
    definition = tool.definition
    description = definition.get("description") or ""
    match definition:
        case {"type": "custom", "format": {"definition": str(grammar)}}:
            description = f"{description}\nThe input follows this grammar:\n{grammar}"
    parameters = CUSTOM_PARAMETERS if tool.kind == "custom" else definition.get("parameters") or NO_PARAMETERS
    return foreign.function_tool(name, description, parameters, definition.get("strict"))


def _definitions(item: JsonObject) -> str:
    return foreign.definitions([_function(*pair) for pair in _flatten(item.get("tools"), None)])


def _tool_choice(choice: Any) -> Any:
    """The same choice as a chat has it. The engine refuses what is neither."""
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            named = [_named_function(name) for name, _ in _flatten(tools, None)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
        case {"type": "function" | "custom", "name": str(name)}:
            return _named_function(_full_name(choice.get("namespace"), name))
    return choice


def _named_function(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


def _add_item(messages: list[JsonObject], item: JsonObject, path: str) -> None:
    match {"type": "message" if "role" in item else "item_reference"} | item:
        case {"type": "message", "role": "assistant"}:
            _assistant_turn(messages)["content"] += _parts(item.get("content"), f"{path}.content")
        case {"type": "message", "role": "user" | "system" | "developer" as role}:
            messages.append({"role": role, "content": _parts(item.get("content"), f"{path}.content")})
        case {"type": "reasoning"}:
            messages.append({"role": "assistant", "content": [], "reasoning": _thought(item, path), "tool_calls": []})
        case {"type": "function_call", "name": str(name), "arguments": str(arguments)}:
            _add_call(messages, item, name, arguments)
        case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
            _add_call(messages, item, name, json.dumps({"input": text}, ensure_ascii=False))
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            _add_result(messages, item, _parts(item.get("output"), f"{path}.output"))
        case {"type": "tool_search_call", "arguments": arguments}:
            _add_call(messages, item, SEARCH, arguments)
        case {"type": "tool_search_output"}:
            _add_result(messages, item, _definitions(item))
        case {"type": "item_reference", "id": _}:
            raise InvalidRequestError(f"{path} refers to an earlier item, but {STATELESS}")
        case {"type": "additional_tools"}:
            messages.append({"role": "system", "content": _definitions(item)})
        case {"type": "compaction"}:
            raise InvalidRequestError(f"{path} is a history that only OpenAI's models can read; {STATELESS}")
        case {"type": str(kind)} if kind not in ("message", "function_call", "custom_tool_call", "item_reference"):
            text = foreign.block_text(item)  # Such an item is a hosted tool's call, or its output.
            if kind.endswith("_output"):
                _add_result(messages, item, text)
            elif text:
                _assistant_turn(messages)["content"].append({"type": "text", "text": text})
        case _:
            raise InvalidRequestError(f"{path} lacks one of its fields, or has an unknown role: {abbreviate(item)}")


def _assistant_turn(messages: list[JsonObject]) -> JsonObject:
    """A thought, and the texts and calls that follow it, are one message, as they were when the model wrote them."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]


def _add_call(messages: list[JsonObject], item: JsonObject, name: str, arguments: Any) -> None:
    function = {"name": _full_name(item.get("namespace"), name), "arguments": arguments}
    _assistant_turn(messages)["tool_calls"].append(
        {"id": item.get("call_id"), "type": "function", "function": function}
    )


def _add_result(messages: list[JsonObject], item: JsonObject, content: str | list[JsonObject]) -> None:
    messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})


def _thought(item: JsonObject, path: str) -> str:
    match item:
        case {"encrypted_content": str(marked)} if marked.startswith(THOUGHT_MARK):
            return marked.removeprefix(THOUGHT_MARK)
    return "\n".join(part.get("text", "") for part in _parts(item.get("content") or item.get("summary") or "", path))


def _parts(content: Any, path: str) -> list[JsonObject]:
    """A chat's parts: texts, images, and the bare type of each file or sound, which no model here can read."""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "input_image", "image_url": str(url)} if url:
                parts.append(image_part(url, part.get("detail")))
            case {"type": "input_image", "file_id": str()}:
                parts.append({"type": "input_file"})
            case {"type": "input_image"}:
                raise InvalidRequestError(f"an input_image in {path} needs a string as its image_url")
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_file" | "input_audio" as kind}:
                parts.append({"type": kind})
            case _:
                raise InvalidRequestError(f"{path} must be text or a list of parts, got {abbreviate(part)}")
    return parts
