"""Gemma 3, for text. Five of every six layers have a sliding window, with a RoPE of their own.

Each half of a layer has a norm after it as well as before, the norms are zero-centred, the MLP's gate is GELU, and the
embeddings are scaled up. The defaults here are those of transformers, on which the published configs rely.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from vsgl.checkpoint.config.decoder import DecoderConfig, read_decoder
from vsgl.checkpoint.config.rope import parse_rope, without_nulls
from vsgl.checkpoint.config.sampling import published
from vsgl.checkpoint.config.windows import FULL, GGUF_WINDOW_KEYS, SLIDING, WindowConfig, gguf_windows
from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.formats.format import Conventions
from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.checkpoint.formats.gguf_layouts import DECODER
from vsgl.checkpoint.spec import LayerSpec, MlpSpec, ModelSpec
from vsgl.protocol.validation import JsonObject

DEFAULTS: JsonObject = {"vocab_size": 262208, "num_hidden_layers": 26}
SHARED_DEFAULTS: JsonObject = {  # Gemma 4 has these too.
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
# The first configs also have `hidden_act`, which transformers does not read.
SWITCHES: JsonObject = {"attention_bias": False, "per_layer_config": {}, "is_causal": True}
SIZES = {34: "4B", 48: "12B", 62: "27B"}  # The larger models, by their numbers of layers.


class GemmaConfig(WindowConfig):
    """What Gemma 3 and 4 have beyond the keys of all decoders."""

    sliding_window_pattern: PositiveInt = 6
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    final_logit_softcapping: PositiveFloat | None = None
    rope_local_base_freq: PositiveFloat = 1e4
    rope_parameters: dict[Literal["sliding_attention", "full_attention"], JsonObject] = Field(default_factory=dict)

    def decoder(self, raw: JsonObject) -> DecoderConfig:
        """Its RoPE is that of the layers with no window."""
        return read_decoder(self.others_in(raw) | {"rope_parameters": self.rope_parameters.get(FULL)}, SWITCHES)

    def spec(self, config: DecoderConfig, layers: list[LayerSpec]) -> ModelSpec:
        given = {"rope_parameters": self.rope_parameters.get(SLIDING, {}), "rope_theta": self.rope_local_base_freq}
        window_rope, warnings = parse_rope(given | {"max_position_embeddings": config.max_position_embeddings})
        return replace(
            config.spec(layers),
            window_rope=window_rope,
            warnings=(*config.warnings, *warnings),
            embedding_scale=math.sqrt(config.hidden_size),
            logit_cap=self.final_logit_softcapping,
        )


class Gemma3Config(GemmaConfig):
    sliding_window: PositiveInt = 4096
    query_pre_attn_scalar: PositiveFloat = 256


def text_config(raw: JsonObject, defaults: JsonObject) -> JsonObject:
    """Most checkpoints have a vision tower too, and the decoder's keys are then in `text_config`."""
    given = without_nulls(raw)
    shared = ("model_type", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config", "quantization")
    outer = {key: given[key] for key in shared if key in given}
    return SHARED_DEFAULTS | defaults | without_nulls(given.get("text_config", given)) | outer


def read_config(raw: JsonObject) -> ModelSpec:
    raw = text_config(raw, DEFAULTS)
    own = Gemma3Config.model_validate(raw)
    config = own.decoder(raw)
    attention = replace(config.attention(qk_norm=True), scale=own.query_pre_attn_scalar**-0.5)
    mlp = MlpSpec(config.intermediate_size, "geglu")
    windows = own.windows(config.num_hidden_layers)
    layers = [LayerSpec(replace(attention, window=window), mlp, norms_outputs=True) for window in windows]
    return replace(own.spec(config, layers), zero_centered_norms=True)


def tensor_names(stored: Collection[str]) -> dict[str, str]:
    """Beside a vision tower, the published files have the decoder and its head under `language_model`."""
    is_nested = "language_model.model.norm.weight" in stored
    return {"model.": "language_model.model.", "lm_head": "language_model.lm_head"} if is_nested else {}


def gguf_config(header: GgufHeader) -> JsonObject:
    return gguf_windows(header) | {
        "dtype": "bfloat16",  # A file may have fp16, in which the activations would overflow.
        "final_logit_softcapping": header.optional("final_logit_softcapping") or None,
        "rope_local_base_freq": header.optional("rope.freq_base_swa") or header.optional("rope.local.freq_base"),
    }


def _gguf_config(header: GgufHeader, config: JsonObject) -> JsonObject:
    """No key gives the scale of the scores, so it is told by the model's size, as in llama.cpp."""
    size = SIZES.get(config["num_hidden_layers"])
    scalar = config["hidden_size"] / config["num_attention_heads"] if size == "27B" else config["head_dim"]
    own = gguf_config(header) | {"query_pre_attn_scalar": scalar, "rms_norm_eps": header.optional(GGUF_EPSILON)}
    if _is_ollamas(header):
        # Ollama's files leave out that the larger models stretch RoPE, and some have a cap that no model was given.
        own["rope_theta"] = header.optional("rope.global.freq_base", config.get("rope_theta"))
        own["rope_scaling"] = {"rope_type": "linear", "factor": 8} if size else None
        own["final_logit_softcapping"] = None
    return own


def _is_ollamas(header: GgufHeader) -> bool:
    return any(map(header.optional, ["rope.global.freq_base", "vision.block_count"]))


def _tokenizer_keys(header: GgufHeader) -> JsonObject:
    """Ollama keeps a model's template beside the file, and in another language."""
    lacks_template = _is_ollamas(header) and "tokenizer.chat_template" not in header.metadata
    return {"tokenizer.ggml.add_space_prefix": False} | (
        {"tokenizer.chat_template": TEMPLATE} if lacks_template else {}
    )


# There is no turn for the system, whose text opens the user's first.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{% endif %}"
    "{{ m.content | trim }}{{ '\\n\\n' if m.role == 'system' else '<end_of_turn>\\n' }}"
    "{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)
GGUF_EPSILON = "attention.layer_norm_rms_epsilon"
GGUF_KEYS = (*GGUF_WINDOW_KEYS, "final_logit_softcapping", "rope.local.freq_base", "rope.global.freq_base")
GGUF_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GGUF = GgufArchitecture(
    "gemma3",
    model_type="gemma3_text",
    layout=replace(DECODER.with_names(GGUF_NAMES), required_keys={}),
    conventions=Conventions(norms_include_one=True),
    own_config=_gguf_config,
    tokenizer_keys=_tokenizer_keys,
    own_keys=(*GGUF_KEYS, GGUF_EPSILON),
)
FAMILY = Family(
    model_types=("gemma3", "gemma3_text"),
    read_config=read_config,
    gguf=(GGUF,),
    tensor_names=tensor_names,
    sampling=published("Gemma 3", temperature=1.0, top_k=64, top_p=0.95),
)
