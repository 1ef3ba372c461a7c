"""gpt-oss. Every other layer has a short sliding window, attention has sinks, and all the linear layers have biases.

Its experts have a clamped SwiGLU, and are published in MXFP4. The defaults here are those of transformers.
"""

from collections.abc import Collection
from dataclasses import replace

from pydantic import PositiveInt

from vsgl.checkpoint.config.decoder import read_decoder, usual_switches_but
from vsgl.checkpoint.config.quantization import Packing
from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.config.sampling import published
from vsgl.checkpoint.config.windows import GGUF_WINDOW_KEYS, WindowConfig, gguf_windows
from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.checkpoint.formats.gguf_layouts import DECODER
from vsgl.checkpoint.spec import LayerSpec, ModelSpec, MoeSpec
from vsgl.protocol.validation import JsonObject

DEFAULTS: JsonObject = {"num_experts_per_tok": 4, "rms_norm_eps": 1e-5, "rope_theta": 150000}
DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
SWITCHES = usual_switches_but("attention_bias") | {"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}


class GptOssConfig(WindowConfig):
    sliding_window: PositiveInt = 128
    sliding_window_pattern: PositiveInt = 2


def read_config(raw: JsonObject) -> ModelSpec:
    raw = DEFAULTS | without_nulls(raw)
    own = GptOssConfig.model_validate(raw)
    rest = own.others_in(raw)
    if "rope_scaling" not in raw:
        rest.setdefault("rope_parameters", DEFAULT_ROPE)
    if is_mxfp4 := raw.get("quantization_config", {}).get("quant_method") == "mxfp4":
        del rest["quantization_config"]
    config = read_decoder(rest, SWITCHES, head_dim=64)
    if not config.num_experts:
        raise KeyError("num_local_experts")
    attention = replace(config.attention(qkv_bias=True), output_bias=True, has_sinks=True)
    sizes = (config.num_experts, config.num_experts_per_tok, config.intermediate_size)
    experts = MoeSpec(*sizes, normalizes_weights=True, activation="clamped_swiglu", has_biases=True)
    windows = own.windows(config.num_hidden_layers)
    spec = config.spec(LayerSpec(replace(attention, window=window), experts) for window in windows)
    return replace(spec, storage=replace(spec.storage, packing=Packing(method="mxfp4", bits=4))) if is_mxfp4 else spec


def tensor_names(stored: Collection[str]) -> dict[str, str]:
    """`qwen3/sources/interleaved_experts.py` finds the experts."""
    return {"mlp.gate.": "mlp.router.", "sinks.weight": "sinks"}


def _gguf_config(header: GgufHeader, config: JsonObject) -> JsonObject:
    """Most files do not say that YaRN's range is left unrounded."""
    return gguf_windows(header) | {
        "dtype": "bfloat16",  # A file may have fp16, in which the activations would overflow.
        "intermediate_size": config["moe_intermediate_size"],
        "rope_scaling": {"truncate": False},
    }


GGUF_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks": "self_attn.sinks",
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},  # These are for the biases.
}
GGUF = GgufArchitecture(
    "gpt-oss",
    model_type="gpt_oss",
    layout=DECODER.with_names(GGUF_NAMES),
    has_experts=True,
    own_config=_gguf_config,
    own_keys=GGUF_WINDOW_KEYS,
)
FAMILY = Family(
    model_types=("gpt_oss",),
    read_config=read_config,
    gguf=(GGUF,),
    tensor_names=tensor_names,
    sampling=published("gpt-oss", temperature=1.0, top_p=1.0),
)
