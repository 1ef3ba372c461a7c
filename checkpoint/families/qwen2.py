"""Qwen2 and Qwen2.5. They are Llama with a bias on the queries, keys and values."""

from vsgl.checkpoint.config.decoder import read_decoder, usual_switches_but
from vsgl.checkpoint.config.sampling import published
from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject


def read_config(raw: JsonObject) -> ModelSpec:
    config = read_decoder(raw, usual_switches_but("attention_bias"))
    return config.spec(config.layers(config.attention(qkv_bias=True)))


FAMILY = Family(
    model_types=("qwen2",),
    read_config=read_config,
    gguf=(GgufArchitecture("qwen2", model_type="qwen2"),),
    sampling=published("Qwen2", temperature=0.7, top_k=20, top_p=0.8),
)
