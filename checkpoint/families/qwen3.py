"""Qwen3, dense or with experts, and its embedders and rerankers. It is Llama with a norm on each query and key."""

from vsgl.checkpoint.config.decoder import read_decoder
from vsgl.checkpoint.config.sampling import published
from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject


def read_config(raw: JsonObject) -> ModelSpec:
    config = read_decoder(raw, head_dim=128 if raw["model_type"] == "qwen3" else None)
    return config.spec(config.layers(config.attention(qk_norm=True)))


FAMILY = Family(
    model_types=("qwen3", "qwen3_moe"),
    read_config=read_config,
    gguf=(
        # The first files of Qwen3-Embedding fail to ask for the token that it pools.
        GgufArchitecture("qwen3", model_type="qwen3", embedder_suffix="<|endoftext|>"),
        GgufArchitecture("qwen3moe", model_type="qwen3_moe", has_experts=True),
    ),
    sampling=published("Qwen3", temperature=0.6, top_k=20, top_p=0.95),
)
