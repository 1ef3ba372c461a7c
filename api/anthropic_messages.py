"""Anthropic's `/v1/messages`: its request as a `Chat`, and the answer's blocks as its content."""

import json
from typing import Any, Literal

from pydantic import Field

from vsgl.api.blocks import Block, Turn
from vsgl.api.bodies import Body
from vsgl.api.errors import anthropic_error
from vsgl.api.fields import TemplateBody, placeholder, sampling_params, warn_unsupported
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.params import NO_LIMIT
from vsgl.protocol.validation import JsonObject, JsonObjects, abbreviate

# Anthropic's coding agent opens its system prompt with this line. It differs between conversations, so with it no two
# of them would share a prefix.
ATTRIBUTION = "x-anthropic-billing-header"
SIGNATURE = "vsgl"  # Clients keep only a thought that has a signature, and vsgl does not check it.
STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}


class Thinking(Body):
    type: str = "disabled"
    budget_tokens: int | None = None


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
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat = OutputFormat()  # This is the older place of `output_config.format`.
    stop_sequences: Any = None

    def chat(self) -> Chat:
        system = _text_of(self.system, "system")
        if system.startswith(ATTRIBUTION):
            system = system.partition("\n")[2]
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _chat_messages(message, f"messages[{index}]")
        thinks = self.thinking.type != "disabled"
        kwargs = {"enable_thinking": thinks} | self.template_kwargs(self.output_config.effort if thinks else None)
        match messages[-1]:
            case {"role": "assistant", "content": "", "tool_calls": []}:
                messages.pop()
            case {"role": "assistant", "tool_calls": []}:  # The answer goes on from there.
                kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
        tools = [_function(tool) for tool in self.tools if tool.get("type") in (None, "custom")]
        if len(tools) < len(self.tools):
            warn_unsupported("a hosted tool")
        parallel = not self.tool_choice.disable_parallel_tool_use
        return Chat(messages, kwargs, tools, self.tool_choice.as_openai(), parallel)


def _function(tool: JsonObject) -> JsonObject:
    function = {
        "name": tool.get("name"),
        "description": tool.get("description") or "",
        "parameters": tool.get("input_schema"),
    }
    return {"type": "function", "function": function | ({"strict": True} if tool.get("strict") else {})}


def _chat_messages(message: JsonObject, path: str) -> list[JsonObject]:
    """A user's message may hold tool results, and each of those is a message of its own to a template."""
    role = message.get("role")
    if role not in ("user", "assistant", "system"):
        raise InvalidRequestError(f"{path}.role must be user, assistant or system, got {abbreviate(role)}")
    thoughts, calls, results, others = [], [], [], []
    for block in _blocks(message.get("content"), f"{path}.content"):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "name": str(name), "input": dict(arguments)}:
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case {"type": "tool_result"}:
                text = _text_of(block.get("content") or "", f"a tool_result in {path}")
                text = f"Error: {text}" if block.get("is_error") else text
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
            case _:
                others.append(block)
    own: JsonObject = {"role": role, "content": _text_of(others, f"{path}.content")}
    if role == "assistant":
        return [own | {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}]
    return results if results and not own["content"] else [*results, own]


def _blocks(content: Any, path: str) -> list[Any]:
    if not isinstance(content, str | list):
        raise InvalidRequestError(f"{path} must be text or a list of blocks, got {abbreviate(content)}")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text_of(content: Any, path: str) -> str:
    texts = []
    for block in _blocks(content, path):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                texts.append(text)
            case {"type": "image" | "document" as kind}:
                texts.append(placeholder(kind))
            case {"type": str(kind)} if kind not in ("text", "thinking", "tool_use"):
                warn_unsupported("a kind of content block that only Anthropic's models read")
            case _:
                raise InvalidRequestError(f"{path} has a block that lacks one of its fields: {abbreviate(block)}")
    return "\n".join(texts)


class MessagesEncoder:
    def __init__(self, fields: JsonObject) -> None:
        self.body = body = MessagesBody(**fields)
        self.chat = body.chat()
        if body.thinking.budget_tokens:
            warn_unsupported("the field thinking.budget_tokens")
        schemas = (body.output_config.format.json_schema, body.output_format.json_schema)
        self.params = sampling_params(
            fields | {"n": 1, "logprobs": None, "prompt_logprobs": None},
            max_tokens=NO_LIMIT,
            stop=body.stop_sequences,
            json_schema=next((schema for schema in schemas if schema is not None), None),
        )

    def whole(self, turn: Turn) -> JsonObject:
        return {
            "id": f"msg_{turn.id}",
            "type": "message",
            "role": "assistant",
            "model": turn.model,
            "content": [_content(block) for block in turn.blocks],
            **_stop(turn),
            "usage": _usage(turn),
        }

    def turn_started(self, turn: Turn) -> list[JsonObject]:
        return [{"type": "message_start", "message": self.whole(turn)}]

    def block_started(self, turn: Turn, block: Block) -> list[JsonObject]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def block_grew(self, turn: Turn, block: Block, text: str) -> list[JsonObject]:
        if block.kind == "call":  # Its input must be an object, so it is sent when it is known to be one.
            return []
        name = "thinking" if block.kind == "thought" else "text"
        return [_delta(block, {"type": f"{name}_delta", name: text})]

    def block_ended(self, turn: Turn, block: Block) -> list[JsonObject]:
        events = []
        if block.kind == "thought":
            events.append(_delta(block, {"type": "signature_delta", "signature": SIGNATURE}))
        elif block.kind == "call":
            events.append(_delta(block, {"type": "input_json_delta", "partial_json": json.dumps(_input(block))}))
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def turn_ended(self, turn: Turn, error: EngineError | None) -> list[JsonObject]:
        if error:
            return [anthropic_error(str(error), error.status)]
        return [{"type": "message_delta", "delta": _stop(turn), "usage": _usage(turn)}, {"type": "message_stop"}]

    def keep_alive(self, turn: Turn) -> list[JsonObject]:
        return [{"type": "ping"}]


def _content(block: Block) -> JsonObject:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.pieces else ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}
    return {"type": "text", "text": block.text}


def _input(call: Block) -> JsonObject:
    """Arguments that are cut off or are not a JSON object become none, which the client's own checks then report."""
    try:
        arguments = json.loads(call.text, strict=False)
        json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _delta(block: Block, delta: JsonObject) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _stop(turn: Turn) -> JsonObject:
    if not turn.finish:
        return {"stop_reason": None, "stop_sequence": None}
    if turn.finish.reason == "stop" and turn.finish.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": turn.finish.stop_string}
    return {"stop_reason": STOP_REASONS.get(turn.finish.reason, "end_turn"), "stop_sequence": None}


def _usage(turn: Turn) -> JsonObject:
    """Unlike OpenAI's count, `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": turn.prompt_tokens - turn.cached_tokens,
        "cache_read_input_tokens": turn.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": turn.output_tokens,
    }
