"""Mistral, which is Llama with a sliding window in every layer, or in none. In GGUF it has Llama's architecture."""

from dataclasses import replace

from pydantic import BaseModel, NonNegativeInt

from vsgl.checkpoint.config.decoder import read_decoder
from vsgl.checkpoint.families.family import Family
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject


class MistralConfig(BaseModel):
    sliding_window: NonNegativeInt | None = 4096  # A config has this unless it gives a null.


def read_config(raw: JsonObject) -> ModelSpec:
    window = MistralConfig.model_validate(raw).sliding_window
    config = read_decoder(raw | {"sliding_window": None})
    attention = replace(config.attention(), window=window if window and window < config.context_length else None)
    return config.spec(config.layers(attention))


FAMILY = Family(model_types=("mistral",), read_config=read_config)
