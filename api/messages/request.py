"""A request to Anthropic's `/v1/messages` as a `Chat`."""

import json
from typing import Any, Literal

from pydantic import Field

from vsgl.api.fields import foreign
from vsgl.api.fields.images import image_part, inline_image_part
from vsgl.api.fields.sampling import TemplateBody
from vsgl.api.http.bodies import Body
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, JsonObjects, abbreviate

# Anthropic's coding agent opens its system prompt with this line. It differs between conversations, so with it no two
# of them would share a prefix.
ATTRIBUTION = "x-anthropic-billing-header"
HOSTED_SEARCH = "tool_search_tool"

Tools = dict[str, JsonObject]  # By name, in a chat's shape.


class OutputFormat(Body):
    json_schema: JsonObject | None = Field(default=None, alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat = OutputFormat()


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> str | JsonObject:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class MessagesBody(TemplateBody):
    messages: JsonObjects = Field(min_length=1)
    system: Any = ""
    tools: JsonObjects = Field(default=[])
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat = OutputFormat()  # This is the older place of `output_config.format`.

    def chat(self) -> Chat:
        own = [tool for tool in self.tools if tool.get("type") in (None, "custom")]
        hosted = [tool["type"] for tool in self.tools if tool.get("type") not in (None, "custom")]
        foreign.refuse_only_hosted(hosted, own)
        by_name = {str(tool.get("name")): _function(tool) for tool in own}
        # A search that the server is meant to run would find nothing here, so then no tool is deferred.
        defers = not any(str(kind).startswith(HOSTED_SEARCH) for kind in hosted)
        tools = [_function(tool) | {"defer_loading": defers and bool(tool.get("defer_loading"))} for tool in own]

        system = _content(_parts(self.system, "system", by_name))
        if isinstance(system, str) and system.startswith(ATTRIBUTION):
            system = system.partition("\n")[2]
        messages: list[JsonObject] = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _chat_messages(message, f"messages[{index}]", by_name)
        kwargs = self.template_kwargs()
        if self.output_config.effort and self.thinking.type in ("enabled", "adaptive"):
            kwargs.setdefault("reasoning_effort", self.output_config.effort)
        match messages[-1]:
            case {"role": "assistant", "content": "", "tool_calls": []}:
                messages.pop()
            case {"role": "assistant", "tool_calls": []}:  # The answer goes on from there.
                kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
        return Chat(
            messages,
            kwargs,
            tools,
            tool_choice=self.tool_choice.as_openai(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            fallback_kwargs={"enable_thinking": False} | self.fallback_kwargs(),
        )


def _function(tool: JsonObject) -> JsonObject:
    return foreign.function_tool(
        tool.get("name"), tool.get("description"), tool.get("input_schema"), tool.get("strict")
    )


def _chat_messages(message: JsonObject, path: str, tools: Tools) -> list[JsonObject]:
    """A user's message may hold tool results, and each of those is a message of its own to a template."""
    role = message.get("role")
    if role not in ("user", "assistant", "system"):
        raise InvalidRequestError(f"{path}.role must be user, assistant or system, got {abbreviate(role)}")
    thoughts = []
    calls = []
    results = []
    others = []
    for block in _blocks(message.get("content"), f"{path}.content"):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "name": str(name), "input": dict(arguments)}:
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case {"type": "tool_result"}:
                results.append(_tool_message(block, f"a tool_result in {path}", tools))
            case _:
                others.append(block)
    content = _content(_parts(others, f"{path}.content", tools))
    if role == "assistant":
        own = {"role": role, "content": content, "reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        return [*results, own]
    return results if results and not content else [*results, {"role": role, "content": content}]


def _tool_message(result: JsonObject, path: str, tools: Tools) -> JsonObject:
    content = _content(_parts(result.get("content") or "", path, tools))
    if result.get("is_error"):
        content = f"Error: {content}" if isinstance(content, str) else [_text_part("Error:"), *content]
    return {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content}


def _blocks(content: Any, path: str) -> list[Any]:
    if not isinstance(content, str | list):
        raise InvalidRequestError(f"{path} must be text or a list of blocks, got {abbreviate(content)}")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _content(parts: list[JsonObject]) -> str | list[JsonObject]:
    """Parts that are all text become one text."""
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _parts(content: Any, path: str, tools: Tools) -> list[JsonObject]:
    """Blocks as a chat's parts: a text for each that holds any, the images, and the bare type of other documents."""
    parts = []
    for block in _blocks(content, path):
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(_text_part(text))
            case {"type": "search_result", "content": inner} | {"type": "document", "source": {"content": inner}}:
                parts += [*_captions(block), *_parts(inner, path, tools)]
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                parts += [*_captions(block), _text_part(text)]
            case {"type": "document"}:
                parts += [*_captions(block), {"type": "document"}]
            case {"type": "image"}:
                parts.append(_image(block.get("source"), path))
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            } if name in tools:
                parts.append(_text_part(foreign.definitions([tools[name]])))
            case {"type": str(kind)} if kind not in ("text", "thinking", "tool_use"):
                if text := foreign.block_text(block):
                    parts.append(_text_part(text))
            case _:
                raise InvalidRequestError(f"{path} has a block that lacks one of its fields: {abbreviate(block)}")
    return parts


def _image(source: Any, path: str) -> JsonObject:
    match source:
        case {"type": "base64", "data": str(base64)}:
            return inline_image_part(base64)
        case {"type": "url", "url": str(url)}:
            return image_part(url)
        case {"type": "file"}:
            return {"type": "file"}
    raise InvalidRequestError(f'an image in {path} needs a source such as {{"type": "base64", "data": ...}}')


def _captions(block: JsonObject) -> list[JsonObject]:
    captions = {key: block.get(key) for key in ("title", "source", "context")}
    return [_text_part(f"{key.title()}: {text}") for key, text in captions.items() if text and isinstance(text, str)]


def _text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}
