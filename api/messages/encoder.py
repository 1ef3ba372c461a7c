"""The encoder of Anthropic's `/v1/messages`. The answer's blocks are its content."""

import json
from typing import assert_never

from vsgl.api.blocks import Block, Turn, arguments_object
from vsgl.api.fields.constraints import schema_params
from vsgl.api.fields.sampling import sampling_params
from vsgl.api.messages.errors import anthropic_error
from vsgl.api.messages.request import MessagesBody
from vsgl.protocol.errors import EngineError
from vsgl.protocol.outputs import Finish
from vsgl.protocol.validation import JsonObject

SIGNATURE = "vsgl"  # Clients keep only a thought that has a signature, and vsgl does not check it.
DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesEncoder:
    def __init__(self, fields: JsonObject, max_tokens: int) -> None:
        body = MessagesBody(**fields)
        self.body = body
        self.chat = body.chat()
        formats = {"output_config.format": body.output_config.format, "output_format": body.output_format}
        constraints = {name: schema_params(one.json_schema, strict=True) for name, one in formats.items()}
        self.params = sampling_params(fields, body, max_tokens, constraints)

    def whole(self, turn: Turn) -> JsonObject:
        return {
            "id": f"msg_{turn.id}",
            "type": "message",
            "role": "assistant",
            "model": turn.model,
            "content": [_content(turn, block) for block in turn.blocks],
            **self._stop(turn),
            "usage": _usage(turn),
        }

    def turn_started(self, turn: Turn) -> list[JsonObject]:
        return [{"type": "message_start", "message": self.whole(turn)}]

    def block_started(self, turn: Turn, block: Block) -> list[JsonObject]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _opening(block)}]

    def block_grew(self, turn: Turn, block: Block, text: str) -> list[JsonObject]:
        """A call's input must be an object, so it is sent when it is known to be one."""
        return [] if block.kind == "call" else [_delta(block, text)]

    def block_ended(self, turn: Turn, block: Block) -> list[JsonObject]:
        events = []
        if block.kind == "thought":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            events.append({"type": "content_block_delta", "index": block.index, "delta": signature})
        elif block.kind == "call":
            if (arguments := _input(turn, block)) is None:  # As at Anthropic, a call that is cut off never ends.
                return [_delta(block, block.text)]
            events.append(_delta(block, json.dumps(arguments)))
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def turn_ended(self, turn: Turn, error: EngineError | None) -> list[JsonObject]:
        if error:
            return [anthropic_error(str(error), error.status)]
        return [{"type": "message_delta", "delta": self._stop(turn), "usage": _usage(turn)}, {"type": "message_stop"}]

    def keep_alive(self, turn: Turn) -> list[JsonObject]:
        """Anthropic's agent hangs up after ten minutes of pings alone. An empty delta keeps it."""
        return [{"type": "ping"}, *(_delta(block, "") for block in turn.blocks[-1:] if not turn.finish)]

    def _stop(self, turn: Turn) -> JsonObject:
        match turn.finish:
            case None:
                reason = None
            case Finish("tool_calls"):
                reason = "tool_use"
            case Finish("length"):
                is_limit = turn.output_tokens == self.params.max_tokens
                reason = "max_tokens" if is_limit else "model_context_window_exceeded"
            case Finish(_, stop_string) if stop_string:
                return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
            case Finish():
                reason = "end_turn"
            case unknown:
                assert_never(unknown)
        return {"stop_reason": reason, "stop_sequence": None}


def _opening(block: Block) -> JsonObject:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    return {"type": "text", "text": ""}


def _content(turn: Turn, block: Block) -> JsonObject:
    if block.kind == "thought":
        return _opening(block) | {"thinking": block.text, "signature": SIGNATURE}
    if block.kind == "text":
        return _opening(block) | {"text": block.text}
    if (arguments := _input(turn, block)) is None:
        return {"type": "text", "text": f"{block.name}({block.text}"}
    return _opening(block) | {"input": arguments}


def _input(turn: Turn, call: Block) -> JsonObject | None:
    return arguments_object(call.name, call.text, turn.finish if call is turn.blocks[-1] else None)


def _delta(block: Block, text: str) -> JsonObject:
    kind, key = DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _usage(turn: Turn) -> JsonObject:
    """Unlike OpenAI's count, `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": turn.prompt_tokens - turn.cached_tokens,
        "cache_read_input_tokens": turn.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": turn.output_tokens,
    }
