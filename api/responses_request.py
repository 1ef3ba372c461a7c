"""A request to OpenAI's `/v1/responses` as a `Chat`. The server keeps nothing, so each one brings its whole history."""

import json
from typing import Any, NamedTuple

from pydantic import Field, field_validator

from vsgl.api.bodies import Body
from vsgl.api.fields import TemplateBody, placeholder, warn_unsupported
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import Count
from vsgl.protocol.validation import JsonObject, JsonObjects, abbreviate

STATELESS = "this server stores nothing, so send the whole conversation in input"
# Some clients send a thought back only in `encrypted_content`. Ours is the plain text after this mark.
THOUGHT_MARK = "vsgl:"
# A custom tool takes free text. The model sees it as a function of one string.
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    """One of the request's tools that the model can call."""

    namespace: str | None
    definition: JsonObject

    @property
    def is_custom(self) -> bool:
        return bool(self.definition["type"] == "custom")


class TextOptions(Body):
    format: JsonObject = Field(default={"type": "text"})
    verbosity: Any = None

    def json_schema(self) -> JsonObject | None:
        match self.format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "schema": dict(schema)}:
                return schema
        raise InvalidRequestError(
            "text.format must have the type text, json_object, or json_schema with a schema, "
            f"got {abbreviate(self.format)}"
        )


class ResponsesBody(TemplateBody):
    input: JsonObjects = Field(default=[])
    instructions: str | None = None
    tools: JsonObjects = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    max_output_tokens: Count | None = None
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

    def callable_tools(self) -> dict[str, Tool]:
        """The tools by the names that the model sees. A namespace's name goes in front of those of its tools."""
        added = [item.get("tools") for item in self.input if item.get("type") == "additional_tools"]
        return {name: tool for tools in [self.tools, *added] for name, tool in _flatten(tools, None)}

    def chat(self, tools: dict[str, Tool]) -> Chat:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            _add_item(messages, item, f"input[{index}]")
        if not messages:
            raise InvalidRequestError("input is empty")
        kwargs = self.template_kwargs()
        functions = [_function(name, tool) for name, tool in tools.items()]
        return Chat(messages, kwargs, functions, _tool_choice(self.tool_choice), self.parallel_tool_calls)


def _flatten(tools: Any, namespace: str | None) -> list[tuple[str, Tool]]:
    found = []
    for tool in tools if isinstance(tools, list) else [tools]:
        match tool:
            case {"type": "function" | "custom", "name": str(name)} if name:
                found.append((_full_name(namespace, name), Tool(namespace, tool)))
            case {"type": "namespace", "name": str(name), "tools": list(inner)} if not namespace:
                found += _flatten(inner, name)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                warn_unsupported("a hosted tool")  # Coding agents offer web search unasked, so it is no error.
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
    parameters = (
        CUSTOM_PARAMETERS if tool.is_custom else definition.get("parameters") or {"type": "object", "properties": {}}
    )
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if definition.get("strict") else {})}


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
            text = _text_of(item.get("content"), f"{path}.content")
            _assistant_turn(messages)["content"].append({"type": "text", "text": text})
        case {"type": "message", "role": "user" | "system" | "developer" as role}:
            messages.append({"role": role, "content": _text_of(item.get("content"), f"{path}.content")})
        case {"type": "reasoning"}:
            messages.append({"role": "assistant", "content": [], "reasoning": _thought(item, path), "tool_calls": []})
        case {"type": "function_call", "name": str(name), "arguments": str(arguments)}:
            _add_call(messages, item, name, arguments)
        case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
            _add_call(messages, item, name, json.dumps({"input": text}, ensure_ascii=False))
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            content = _text_of(item.get("output"), f"{path}.output")
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        case {"type": "item_reference", "id": _}:
            raise InvalidRequestError(f"{path} refers to an earlier item, but {STATELESS}")
        case {"type": "additional_tools"}:
            pass
        case {"type": str(kind)} if kind not in ("message", "function_call", "custom_tool_call", "item_reference"):
            warn_unsupported("a kind of input item that only OpenAI's models read")
        case _:
            raise InvalidRequestError(f"{path} lacks one of its fields, or has an unknown role: {abbreviate(item)}")


def _assistant_turn(messages: list[JsonObject]) -> JsonObject:
    """A thought, and the texts and calls that follow it, are one message, as they were when the model wrote them."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]


def _add_call(messages: list[JsonObject], item: JsonObject, name: str, arguments: str) -> None:
    function = {"name": _full_name(item.get("namespace"), name), "arguments": arguments}
    _assistant_turn(messages)["tool_calls"].append(
        {"id": item.get("call_id"), "type": "function", "function": function}
    )


def _thought(item: JsonObject, path: str) -> str:
    match item:
        case {"encrypted_content": str(marked)} if marked.startswith(THOUGHT_MARK):
            return marked.removeprefix(THOUGHT_MARK)
    return _text_of(item.get("content") or item.get("summary") or "", path)


def _text_of(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "input_image" | "input_file" | "input_audio" as kind}:
                texts.append(placeholder(kind.removeprefix("input_")))
            case _:
                raise InvalidRequestError(f"{path} must be text or a list of text parts, got {abbreviate(part)}")
    return "\n".join(texts)
