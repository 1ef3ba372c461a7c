"""A key that vsgl does not read is harmless, or has a value at which it does nothing, or is refused.

A GGUF file's architecture has few keys, and each is there for a reason, so an unknown one is refused. A `config.json`
also collects notes from every tool that has touched it, and so do a GGUF file's other prefixes. An unknown key there is
refused if its name speaks of arithmetic.

The tables here hold for every family, since a config often has the keys of the one that its model was converted from.
A key that a family reads, or has among its own switches, never comes here.
"""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from vsgl.protocol.validation import JsonObject

# Given a value and what has been read of the config, this says whether the key changes nothing.
IsNeutral = Callable[[Any, JsonObject], bool]


def _one_of(*neutral: Any) -> IsNeutral:
    return lambda value, _: value in neutral


def _same_as(key: str) -> IsNeutral:
    return lambda value, config: bool(value == config[key])


def _is_usual_scale(value: Any, config: JsonObject) -> bool:
    return not value or math.isclose(value, config["head_dim"] ** -0.5, rel_tol=1e-6)


def _is_no_window(value: Any, config: JsonObject) -> bool:
    return not value or bool(value >= config["max_position_embeddings"])


def _words(pattern: str) -> re.Pattern[str]:
    """Match these as whole parts of a key's name."""
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.VERBOSE | re.IGNORECASE)


# A key that has one of these words does nothing only if it is 1, false or null.
FACTOR_WORDS = _words("scales? | scaling | scalar | multipliers? | mult | mup")
# A key that has one of these does nothing only if it is 0, false, null or empty.
SWITCH_WORDS = _words(
    """
    soft_?cap(ping)? | cap | clip | clamp | swiglu | sliding | window | swa | sinks? | local_attention | alibi
    | rope | nope | rotary | ntk | logn | bidirectional | non_?causal | prefix_lm | hadamard | rotations? | rotated
    | parallel_(residual|attn|block) | (attn|attention|qk)_temperature | norm_head | post_norm | sandwich | kv_shared
    """
)
# These are about training, or about parts of a model that text does not pass through.
UNRELATED_WORDS = _words(
    "loss | dropout | grad | init | lora | train(ing)? | vision | image | video | audio | mm | mtp"
)

NEUTRAL_IN_JSON: dict[str, IsNeutral] = {
    "attention_multiplier": _is_usual_scale,
    "attention_scale": _is_usual_scale,
    "softmax_scale": _is_usual_scale,
    "query_pre_attn_scalar": _same_as("head_dim"),
    "v_head_dim": _same_as("head_dim"),
    "rotary_dim": _same_as("rotary_dim"),
    "dim_model_base": _same_as("hidden_size"),
    "scale_depth": _one_of(),
    "scale_embedding": _one_of(False),
    "scale_attn_by_inverse_layer_idx": _one_of(False),
    "scale_attn_weights": _one_of(True),
    "rotary_pct": _one_of(1),
    "rope_pct": _one_of(1),
    "use_rope": _one_of(True),
    "no_rope_layers": lambda value, _: all(value),  # Despite the name, a 1 stands for a layer that has RoPE.
    "position_embedding_type": _one_of("rope", "rotary"),
    "attention_chunk_size": _is_no_window,
    "sliding_window": _is_no_window,
    "rope_type": _one_of("default"),
    "causal": _one_of(True),
    "attn_output_gate": _same_as("attn_output_gate"),
    "hidden_activation": _one_of("silu", "swish"),
    "scoring_func": _one_of("softmax"),
    "score_function": _one_of("softmax"),
    "topk_method": _one_of("greedy"),
    "n_group": _one_of(0, 1),
    "num_loops": _one_of(1),
    "total_ut_steps": _one_of(1),
}
HARMLESS_IN_JSON = {
    "max_window_layers",  # These two count only with `use_sliding_window` or ALiBi, which are refused.
    "alibi_bias_max",
    "rope_full_precision",
}

NEUTRAL_IN_GGUF: dict[str, IsNeutral] = {
    "attention.causal": lambda value, config: bool(value == config.get("causal", True)),
    "attention.sliding_window": _is_no_window,
    "attention.scale": _is_usual_scale,
    "attention.head_dim": _same_as("head_dim"),
    "attention.value_length": _same_as("head_dim"),
    "rope.dimension_count": _same_as("head_dim"),
    "embedding_length_out": _same_as("hidden_size"),
    "expert_gating_func": _one_of(0, 1),  # 1 is the softmax.
    "expert_weights_norm": _same_as("norm_topk_prob"),
    "rope.scaling.attn_factor": _one_of(1),
    "rope.scaling.yarn_ext_factor": _one_of(-1, 1),
    "ssm.v_head_reordered": _one_of(True),
    # llama.cpp takes a 0 for a key that is not set.
    **dict.fromkeys(["logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"], _one_of(0, 1)),
    **dict.fromkeys(["expert_group_count", "expert_group_used_count"], _one_of(0, 1)),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"], _one_of(0)),
    **dict.fromkeys(["attention.max_alibi_bias", "attention.clamp_kqv", "use_parallel_residual"], _one_of(0)),
    **dict.fromkeys(
        ["expert_shared_count", "leading_dense_block_count", "rope.scaling.yarn_log_multiplier"], _one_of(0)
    ),
}
HARMLESS_IN_GGUF = re.compile(
    r"""
    vocab_size | tensor_data_layout | rope\.scaling\.finetuned
    | attention\.layer_norm_epsilon  # An encoder reads this, and the decoders have no norm but RMSNorm.
    | attention\.sliding_window_pattern | rope\.freq_base_swa  # These count only where a family reads a window.
    | rope\.dimension_sections | (rope\.)?mrope_(sections?|interleaved)  # For text, M-RoPE is plain RoPE.
    | (vision|audio|mm)\..* | (image|video|vision_start|vision_end)_token_id  # Ollama keeps the vision tower here.
    | (split|quantize|mradermacher)\..*  # Ollama moves other tools' notes under the architecture.
    """,
    re.VERBOSE,
)
DESCRIPTIVE_PREFIXES = ("general.", "tokenizer.", "quantize.", "split.", "clip.")


def check_switches(raw: JsonObject, switches: JsonObject) -> None:
    """Each of the `switches` must be absent, or have the value that is given there."""
    for key, value in switches.items():
        if raw.get(key, value) != value:
            raise ValueError(f"{key} {raw[key]!r} is not supported; it must be {value!r}")


def check_json_keys(unread: JsonObject, config: JsonObject) -> None:
    """`unread` has no nulls. `config` has the values that are in force."""
    for key, value in unread.items():
        if key in HARMLESS_IN_JSON:
            continue
        if not (NEUTRAL_IN_JSON[key](value, config) if key in NEUTRAL_IN_JSON else _seems_harmless(key, value)):
            raise _refusal(key, value, "use another model, or remove the key if this one was trained without it")


def check_gguf_keys(metadata: JsonObject, read: Collection[str], config: JsonObject) -> None:
    """The keys in `read` are given without the architecture's name."""
    prefix = f"{metadata['general.architecture']}."
    for key, value in metadata.items():
        if key.startswith(prefix):
            own = key.removeprefix(prefix)
            is_neutral = NEUTRAL_IN_GGUF.get(own, _one_of())
            passes = own in read or bool(HARMLESS_IN_GGUF.fullmatch(own)) or is_neutral(value, config)
        else:
            passes = key.startswith(DESCRIPTIVE_PREFIXES) or _seems_harmless(key, value)
        if not passes:
            raise _refusal(key, value, "use another file of this model, or the engine that this one was made for")


def _seems_harmless(key: str, value: Any) -> bool:
    if UNRELATED_WORDS.search(key):
        return True
    if SWITCH_WORDS.search(key):
        return not value
    if FACTOR_WORDS.search(key):
        return value is False or (value == 1 and value is not True)
    return True


def _refusal(key: str, value: Any, advice: str) -> ValueError:
    return ValueError(f"{key:.120} {value!r:.80} is not supported, and the model's answers may depend on it; {advice}")
