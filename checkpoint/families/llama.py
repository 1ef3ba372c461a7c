"""Llama, and the many models that use its config, such as SmolLM2."""

from vsgl.checkpoint.config.decoder import read_decoder
from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.formats.format import Conventions
from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject


def read_config(raw: JsonObject) -> ModelSpec:
    config = read_decoder(raw)
    return config.spec(config.layers(config.attention()))


def _gguf_config(header: GgufHeader, _: JsonObject) -> JsonObject:
    window = header.optional("attention.sliding_window")
    return {"model_type": "mistral", "sliding_window": window} if window else {}


GGUF = GgufArchitecture(
    "llama",
    model_type="llama",
    conventions=Conventions(interleaved_qk=True),
    own_config=_gguf_config,
    own_keys=("attention.sliding_window",),
)
FAMILY = Family(model_types=("llama",), read_config=read_config, gguf=(GGUF,))
