"""Each key of config.json that changes the arithmetic is followed as transformers follows it, or is refused."""

import json

import pytest

from support.checkpoints import QWEN_TOKENIZER, copy_checkpoint, edit_json
from support.logits import assert_same_logits
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.families import parse_config
from vsgl.launcher.preflight import find_checkpoint
from vsgl.runtime.config import EngineConfig

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 256}
# Each case has its changes to the config, and the keys that a warning must name.
CASES = {
    "mscale": ({"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}, []),
    "mscale alone": ({"rope_scaling": YARN | {"mscale": 2.0}}, ["mscale"]),
    "mscale, overruled": (
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "attention_factor": 0.9}},
        ["mscale", "mscale_all_dim"],
    ),
    "no factor": ({"rope_scaling": YARN | {"factor": None}}, []),
    "null for truncate": ({"rope_scaling": YARN | {"truncate": None}}, []),
    "two types": ({"rope_scaling": YARN | {"type": "linear"}}, ["type"]),
    "the original length at the top": ({"rope_scaling": YARN, ORIGINAL: 64}, [ORIGINAL]),
    "scaling replaces parameters": ({"rope_scaling": YARN, "rope_parameters": YARN | {"beta_fast": 4}}, ["beta_fast"]),
    "attn_factor": ({"rope_scaling": YARN | {"attn_factor": 0.87}}, ["attn_factor"]),
    "another type's key": ({"rope_scaling": {"type": "linear", "factor": 2.0, "beta_fast": 8}}, ["beta_fast"]),
    "a factor with no type": ({"rope_scaling": {"factor": 2.0}}, ["factor"]),
    "whole rotation": ({"rope_scaling": YARN, "partial_rotary_factor": 1.0}, []),
    "a window that is off": ({"sliding_window": 8, "use_sliding_window": False}, []),
    "other families' keys, at values that do nothing": (
        {"rope_interleaved": False, "logits_scaling": 1.0, "attention_multiplier": 32**-0.5, "clip_qkv": 0}
        | {"query_pre_attn_scalar": 32, "no_rope_layers": [1, 1], "use_bidirectional_attention": False}
        | {"attention_chunk_size": 1024, "attn_output_gate": False, "use_mup": False},
        [],
    ),
    "other tools' notes": ({"unsloth_fixed": True, "is_llama_config": True, "loss_scale": 8, "capacity": 3}, []),
}


def config_with(folder, **changes):
    return json.loads((folder / "config.json").read_text()) | changes


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_and_each_ignored_key_has_one_warning(tiny, tmp_path, caplog, case):
    changes, ignored = CASES[case]
    edit_json(copy_checkpoint(tiny, tmp_path) / "config.json", **{"rope_parameters": None, "rope_theta": 1e5} | changes)
    find_checkpoint(EngineConfig(model=str(tmp_path)))
    assert_same_logits(tmp_path)
    warnings = [record.message for record in caplog.records if record.name == "vsgl" and record.levelname == "WARNING"]
    assert len(warnings) == len(ignored)
    assert all(f" {key} " in warning for key, warning in zip(ignored, warnings, strict=True))


def test_yarn_with_no_factor_key_stretches_to_the_context(tiny):
    scaling = {"rope_type": "yarn", "original_max_position_embeddings": 128}
    assert parse_config(config_with(tiny, rope_scaling=scaling)).rope.factor == 1024 / 128


def test_scaling_that_is_added_to_a_saved_config_keeps_its_theta_and_says_so(tiny):
    config = parse_config(config_with(tiny, rope_parameters={"rope_theta": 1e6}, rope_scaling=YARN))
    assert config.rope.rope_theta == 1e6 and "transformers would use 10000" in config.warnings[0]


def test_a_window_in_a_llama_is_refused_unless_it_holds_the_whole_context(tiny):
    raw = config_with(tiny, model_type="llama", sliding_window=8, use_sliding_window=None)
    with pytest.raises(ValueError, match="sliding_window 8 is not supported"):
        parse_config(raw)
    assert parse_config(raw | {"sliding_window": 1024}).context_length == 1024


def test_the_context_ends_where_dual_chunk_attention_would_begin(tiny):
    assert parse_config(config_with(tiny, dual_chunk_attention_config={ORIGINAL: 256})).context_length == 256


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("logits_scaling", 8),
        ("logit_scale", 0),
        ("attn_logit_softcapping", 50.0),
        ("final_logit_softcapping", 1),
        ("attention_multiplier", 1.0),
        ("embedding_multiplier", 12),
        ("query_pre_attn_scalar", 256),
        ("scale_emb", 12),
        ("scale_depth", 1),
        ("scale_embeddings", True),
        ("dim_model_base", 256),
        ("routed_scaling_factor", 2.5),
        ("scoring_func", "sigmoid"),
        ("swiglu_limit", 7.0),
        ("rope_interleaved", True),
        ("no_rope_layers", [1, 0]),
        ("rotary_pct", 0.25),
        ("partial_rotary_factor", 0.5),
        ("attention_chunk_size", 64),
        ("use_parallel_residual", True),
        ("use_bidirectional_attention", True),
        ("a_new_kind_of_softcap", 30),
    ],
)
@pytest.mark.parametrize("nested", [False, True], ids=["qwen3", "in qwen3.5's text_config"])
def test_a_key_that_may_change_the_arithmetic_is_refused(tiny, tiny_hybrid, key, value, nested):
    raw = config_with(tiny, **{key: value})
    if nested and key != "partial_rotary_factor":  # That family reads this key.
        raw = {"model_type": "qwen3_5", "text_config": config_with(tiny_hybrid, **{key: value})}
    with pytest.raises(ValueError, match=f"{key} .* is not supported"):
        parse_config(raw)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types.*sliding_attention"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"num_hidden_layers": 2**32}, "num_hidden_layers"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"rope_scaling": YARN, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": {"rope_type": "yarn", "original_max_position_embeddings": 0}}, "original_max_position"),
        ({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, "weight_block_size"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
    ],
)
def test_what_the_decoder_cannot_compute_is_refused_by_name(tiny, tmp_path, changes, named):
    (tmp_path / "config.json").write_text(json.dumps(config_with(tiny, **changes)))
    with pytest.raises(ModelLoadError, match=named):
        _ = Checkpoint(tmp_path).spec


def test_published_configs_have_no_warning():
    data = QWEN_TOKENIZER.parent
    paths = [*data.glob("qwen3-configs/*[B8t].json"), *data.glob("diffusion-configs/[LS]*.json")]
    if not paths:
        pytest.skip("needs the published configs")
    assert [parse_config(json.loads(path.read_text())).warnings for path in paths] == [()] * len(paths)
