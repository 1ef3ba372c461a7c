"""The encoder of OpenAI's `/v1/responses`. Each block of the answer is an output item."""

import itertools
import json
import time
from contextlib import suppress

from vsgl.api.blocks import Block, Turn
from vsgl.api.errors import responses_error
from vsgl.api.fields import sampling_params, warn_unsupported
from vsgl.api.responses_request import THOUGHT_MARK, ResponsesBody
from vsgl.protocol.errors import EngineError
from vsgl.protocol.params import NO_LIMIT
from vsgl.protocol.validation import JsonObject

ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}


class ResponsesEncoder:
    def __init__(self, fields: JsonObject) -> None:
        self.body = body = ResponsesBody(**fields)
        self.tools = body.callable_tools()
        self.chat = body.chat(self.tools)
        if fields.get("top_logprobs") or "message.output_text.logprobs" in body.include:
            warn_unsupported("a wish for logprobs from /v1/responses")
        self.params = sampling_params(
            fields | {"n": 1, "logprobs": None, "prompt_logprobs": None, "verbosity": body.text.verbosity},
            max_tokens=NO_LIMIT if body.max_output_tokens is None else body.max_output_tokens,
            json_schema=body.text.json_schema(),
        )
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
        if self._is_custom(block):  # Its text is still inside JSON, so it is sent when it is whole.
            return []
        return [self._event("function_call_arguments.delta", **place, delta=text)]

    def block_ended(self, turn: Turn, block: Block) -> list[JsonObject]:
        place = _place(turn, block)
        item = self._item(turn, block)
        if block.kind == "thought":
            events = [self._event("reasoning_text.done", **place, text=block.text)]
        elif block.kind == "text":
            events = [self._event("output_text.done", **place, text=block.text, logprobs=[])]
        elif self._is_custom(block):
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
        response = (
            self._response(turn, "failed") | responses_error(str(error), error.status) if error else self.whole(turn)
        )
        return [self._event(response["status"], response=response)]

    def keep_alive(self, turn: Turn) -> list[JsonObject]:
        """A comment would not do, since Codex's idle timer waits for an event."""
        return [self._event("in_progress", response=self._response(turn, "in_progress"))]

    def _event(self, kind: str, **fields: object) -> JsonObject:
        return {"type": f"response.{kind}", "sequence_number": next(self.sequence_numbers), **fields}

    def _response(self, turn: Turn, status: str) -> JsonObject:
        body = self.body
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
            "text": {"format": body.text.format},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            **{name: getattr(body, name) for name in ("instructions", "max_output_tokens", "metadata")},
            **{name: getattr(body, name) for name in ("tools", "tool_choice", "parallel_tool_calls")},
        }

    def _item(self, turn: Turn, block: Block) -> JsonObject:
        item: JsonObject = {"id": _item_id(turn, block), "status": "incomplete" if block.cut_off else "completed"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "thought":
            if "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = THOUGHT_MARK + block.text
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        tool = self.tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.definition["name"]}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, call: Block) -> bool:
        return self.tools[call.name].is_custom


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
    with suppress(ValueError, RecursionError):
        match json.loads(arguments, strict=False):
            case {"input": str(text)}:
                return text
    return arguments
