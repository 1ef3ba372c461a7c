"""Llama, and the many models that use its config, such as SmolLM2."""

from vsgl.checkpoint.config.decoder import read_decoder
from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.formats.format import Conventions
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject


def read_config(raw: JsonObject) -> ModelSpec:
    config = read_decoder(raw)
    return config.spec(config.layers(config.attention()))


FAMILY = Family(
    model_types=("llama",),
    read_config=read_config,
    gguf=(GgufArchitecture("llama", model_type="llama", conventions=Conventions(interleaved_qk=True)),),
)
