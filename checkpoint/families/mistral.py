"""Mistral, which is Llama if it has no sliding window. Its GGUF files have Llama's architecture."""

from vsgl.checkpoint.config.decoder import read_decoder
from vsgl.checkpoint.families.family import Family
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject

DEFAULT_WINDOW = 4096  # A config has this unless it gives a null.


def read_config(raw: JsonObject) -> ModelSpec:
    if window := raw.get("sliding_window", DEFAULT_WINDOW):
        raise ValueError(f"a sliding_window of {window!r} tokens is not supported; it must be null")
    config = read_decoder(raw)
    return config.spec(config.layers(config.attention()))


FAMILY = Family(model_types=("mistral",), read_config=read_config)
