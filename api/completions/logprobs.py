"""Logprobs in OpenAI's two shapes: that of chats, and the older one of completions."""

import codecs
from collections.abc import Callable

from vsgl.protocol.outputs import Logprob
from vsgl.protocol.validation import JsonObject


def chat_logprobs(logprobs: list[Logprob]) -> JsonObject:
    return {"content": [_entry(one) | {"top_logprobs": [_entry(other) for other in one.top]} for one in logprobs]}


class CompletionLogprobs:
    """Encodes one choice's logprobs piece by piece, and keeps count of where each token's text starts."""

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt
        self.offset = len(prompt)
        self.decode = _utf8_decoder()

    def encode(self, echoed: list[Logprob], output: list[Logprob]) -> JsonObject:
        logprobs = echoed + output
        offsets = _offsets_in(self.prompt, echoed)
        for logprob in output:
            offsets.append(self.offset)
            if not logprob.special:  # An output's text leaves special tokens out.
                self.offset += len(self.decode(_bytes(logprob)))
        return {
            "tokens": [_name(logprob) for logprob in logprobs],
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            "top_logprobs": [None if logprob.logprob is None else _by_name(logprob) for logprob in logprobs],
            "text_offset": offsets,
        }


def _offsets_in(prompt: str, logprobs: list[Logprob]) -> list[int]:
    """Where each of a prompt's tokens starts. The tokenizer may have added a BOS or a space that the text lacks."""
    decode = _utf8_decoder()
    offsets = []
    offset = 0
    for logprob in logprobs:
        offsets.append(offset)
        text = decode(_bytes(logprob))
        if not prompt.startswith(text, offset):
            text = "" if logprob.special else text.removeprefix(" ")
        offset = min(offset + len(text), len(prompt))
    return offsets


def _utf8_decoder() -> Callable[[bytes], str]:
    return codecs.getincrementaldecoder("utf-8")("replace").decode


def _entry(logprob: Logprob) -> JsonObject:
    return {"token": _name(logprob), "logprob": logprob.logprob, "bytes": list(_bytes(logprob))}


def _bytes(logprob: Logprob) -> bytes:
    return bytes(logprob.bytes) if logprob.bytes else logprob.text.encode()


def _name(logprob: Logprob) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.bytes) if logprob.bytes else logprob.text


def _by_name(chosen: Logprob) -> dict[str, float | None]:
    """The likeliest tokens and the chosen one. Of two with the same name, the likelier one is kept."""
    table: dict[str, float | None] = {}
    for logprob in (*chosen.top, chosen):
        table.setdefault(_name(logprob), logprob.logprob)
    return table
