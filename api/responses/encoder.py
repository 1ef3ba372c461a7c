"""The encoder of OpenAI's `/v1/responses`. Each block of the answer is an output item."""

import itertools
import json
import time
from contextlib import suppress

from vsgl.api.blocks import Block, Turn
from vsgl.api.fields.constraints import format_params
from vsgl.api.fields.sampling import sampling_params
from vsgl.api.responses.errors import responses_error
from vsgl.api.responses.request import THOUGHT_MARK, ResponsesBody, Tool
from vsgl.protocol.errors import EngineError, InvalidRequestError
from vsgl.protocol.validation import JsonObject

ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
ECHOED = ("instructions", "max_output_tokens", "metadata", "tools", "tool_choice", "parallel_tool_calls")


class ResponsesEncoder:
    def __init__(self, fields: JsonObject, max_tokens: int) -> None:
        body = ResponsesBody(**fields)
        self.body = body
        self.tools = body.callable_tools()
        self.chat = body.chat(self.tools)
        constraints = {"text.format": format_params("text.format", body.text.format)}
        self.params = sampling_params(fields, body, max_tokens, constraints)
        self.echoed = {name: getattr(body, name) for name in ECHOED} | {"text": {"format": body.text.format}}
        for name, value in self.echoed.items():
            try:
                json.dumps(value, allow_nan=False)
            except (ValueError, RecursionError) as error:
                raise InvalidRequestError(f"{name} cannot be repeated in the answer, as JSON: {error}") from None
        self.created_at = int(time.time())
        self.sequence_numbers = itertools.count()

    def whole(self, turn: Turn) -> JsonObject:
        cut_off = turn.blocks[-1].cut_off
        return self._response(turn, "incomplete" if cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": [self._item(turn, block) for block in turn.blocks],
            "usage": {
                "input_tokens": turn.prompt_tokens,
                "input_tokens_details": {"cached_tokens": turn.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": turn.output_tokens,
                "output_tokens_details": {"reasoning_tokens": turn.thought_tokens},
                "total_tokens": turn.prompt_tokens + turn.output_tokens,
            },
        }

    def turn_started(self, turn: Turn) -> list[JsonObject]:
        return [self._event("created", response=self._response(turn, "in_progress")), *self.keep_alive(turn)]

    def block_started(self, turn: Turn, block: Block) -> list[JsonObject]:
        item = self._item(turn, block) | {"status": "in_progress"}
        if block.kind == "call":
            return [self._event("output_item.added", output_index=block.index, item=item)]
        return [
            self._event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self._event("content_part.added", **_place(turn, block), part=_part(block)),
        ]

    def block_grew(self, turn: Turn, block: Block, text: str) -> list[JsonObject]:
        place = _place(turn, block)
        if block.kind == "thought":
            return [self._event("reasoning_text.delta", **place, delta=text)]
        if block.kind == "text":
            return [self._event("output_text.delta", **place, delta=text, logprobs=[])]
        if self._tool(block).kind != "function":  # Its item holds what the JSON stands for, so that must be whole.
            return []
        return [self._event("function_call_arguments.delta", **place, delta=text)]

    def block_ended(self, turn: Turn, block: Block) -> list[JsonObject]:
        place = _place(turn, block)
        item = self._item(turn, block)
        if block.kind == "thought":
            events = [self._event("reasoning_text.done", **place, text=block.text)]
        elif block.kind == "text":
            events = [self._event("output_text.done", **place, text=block.text, logprobs=[])]
        elif self._tool(block).kind == "tool_search":
            events = []
        elif self._tool(block).kind == "custom":
            events = [
                self._event("custom_tool_call_input.delta", **place, delta=item["input"]),
                self._event("custom_tool_call_input.done", **place, input=item["input"]),
            ]
        else:
            events = [self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)]
        if block.kind != "call":
            events.append(self._event("content_part.done", **place, part=_part(block)))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def turn_ended(self, turn: Turn, error: EngineError | None) -> list[JsonObject]:
        if error:
            response = self._response(turn, "failed") | responses_error(str(error), error.status)
        else:
            response = self.whole(turn)
        return [self._event(response["status"], response=response)]

    def keep_alive(self, turn: Turn) -> list[JsonObject]:
        """A comment would not do, since Codex's idle timer waits for an event."""
        return [self._event("in_progress", response=self._response(turn, "in_progress"))]

    def _event(self, kind: str, **fields: object) -> JsonObject:
        return {"type": f"response.{kind}", "sequence_number": next(self.sequence_numbers), **fields}

    def _response(self, turn: Turn, status: str) -> JsonObject:
        return {
            "id": f"resp_{turn.id}",
            "object": "response",
            "created_at": self.created_at,
            "model": turn.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "reasoning": {"effort": self.body.reasoning.effort, "summary": None},
            **self.echoed,
        }

    def _item(self, turn: Turn, block: Block) -> JsonObject:
        item: JsonObject = {"id": _item_id(turn, block), "status": "incomplete" if block.cut_off else "completed"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "thought":
            if "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = THOUGHT_MARK + block.text
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        tool = self._tool(block)
        item["call_id"] = block.call_id
        if tool.kind == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": _parsed(block.text)}
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.kind == "custom":
            return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _tool(self, call: Block) -> Tool:
        """A call to a name that is not listed goes to the client as it is, which then tells the model so."""
        return self.tools.get(call.name) or Tool(None, call.name)


def _item_id(turn: Turn, block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{turn.id}{block.index}"


def _place(turn: Turn, block: Block) -> JsonObject:
    place = {"item_id": _item_id(turn, block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> JsonObject:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _custom_input(arguments: str) -> str:
    """The one string of a custom tool's call. If the model wrote anything else, the tool gets that as it is."""
    match _parsed(arguments):
        case {"input": str(text)}:
            return text
    return arguments


def _parsed(arguments: str) -> object:
    """Arguments that are not JSON stay the text that the model wrote."""
    with suppress(ValueError, RecursionError):
        json.dumps(value := json.loads(arguments), allow_nan=False)
        return value
    return arguments
