"""The size of the weights, as it is worked out from a config."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import MOE, TINY
from vsgl import ModelLoadError
from vsgl.checkpoint.families import parse_config
from vsgl.checkpoint.footprint import (
    GgufSize,
    attention_doubles_at,
    bytes_per_weight,
    check_file_fits,
    check_fit,
    count_parameters,
    efficient_chunk,
)
from vsgl.runtime.config import EngineConfig

# This is the shape of Qwen3-8B, whose model card gives 8.2 billion parameters.
QWEN3_8B = TINY | {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "torch_dtype": "bfloat16",
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.parametrize("changes", [{}, MOE, {"tie_word_embeddings": True}])
def test_the_count_is_that_of_transformers_matrices(changes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | changes))
    expected = sum(weight.numel() for weight in model.parameters() if weight.dim() > 1)
    assert count_parameters(parse_config(TINY | changes)) == expected


def test_an_efficient_chunk_gives_each_expert_32_rows_within_limits():
    moes = [MOE | {"num_experts": experts, "num_experts_per_tok": 8} for experts in (16, 128, 512)]
    assert [efficient_chunk(parse_config(TINY | changes)) for changes in [{}, *moes]] == [128, 128, 512, 1024]


def test_attention_costs_as_much_as_the_gemms_at_the_position_given():
    config = AutoConfig.for_model(**QWEN3_8B)
    with torch.device("meta"):
        layer = AutoModelForCausalLM.from_config(config).model.layers[0]
    gemms = sum(weight.numel() for weight in layer.parameters() if weight.dim() > 1)
    qk_and_pv = 2 * layer.self_attn.q_proj.out_features
    assert attention_doubles_at(parse_config(QWEN3_8B)) == gemms / qk_and_pv


@pytest.mark.parametrize(
    ("changes", "settings", "on_gpu", "expected"),
    [
        ({}, {}, False, 2),
        ({"torch_dtype": None}, {}, False, 2),
        ({"torch_dtype": "float32"}, {}, False, 4),
        ({"torch_dtype": "float32"}, {"dtype": "float16"}, False, 2),
        ({}, {"dtype": "float32"}, False, 2),
        (FP8, {"dtype": "float32"}, False, 4),
        ({}, {"dtype": "float32"}, True, 4),
        ({}, {"backend": "torch"}, False, 4),
        ({}, {"quantization": "int4"}, False, 5 / 8),
        ({"quantization_config": {"quant_method": "awq"}}, {}, False, 4.5 / 8),
        ({}, {"quantization": "int4"}, True, 2),
    ],
)
def test_a_weight_takes_what_the_guide_to_the_kernels_says(changes, settings, on_gpu, expected):
    assert bytes_per_weight(parse_config(QWEN3_8B | changes), EngineConfig(**settings), on_gpu) == expected


def test_a_refusal_gives_both_sizes_and_what_would_fit():
    shape = parse_config(QWEN3_8B)
    check_fit(shape, EngineConfig(), 17 * 10**9, on_gpu=False)
    check_fit(shape, EngineConfig(tp=2, nnodes=2), 9 * 10**9, on_gpu=False)
    with pytest.raises(ModelLoadError) as refusal:
        check_fit(shape, EngineConfig(model="Qwen/Qwen3-8B"), 6 * 10**9, on_gpu=False)
    assert str(refusal.value) == (
        "the 8.2 billion parameters of Qwen/Qwen3-8B need 16.4 GB on this host, but its free memory is 6.0 GB; "
        "what would fit is --quantization int4 (5.1 GB) or a model of under 3.0 billion parameters"
    )
    with pytest.raises(ModelLoadError, match=r"its GPUs have 6\.0 GB; what would fit is a model of under 3\.0"):
        check_fit(shape, EngineConfig(), 6 * 10**9, on_gpu=True)


@pytest.mark.parametrize(
    ("file_gb", "settings", "on_gpu", "expected"),
    [
        (18, {}, False, "18.0 GB .* down to Q2_K"),
        (18, {"quantization": "int4"}, False, "18.0 GB"),
        (64, {"quantization": "int4"}, False, "20.0 GB"),
        (18, {}, True, "64.0 GB .* only --backend cpu"),
        (18, {"backend": "torch"}, False, "128.0 GB"),
        (8, {}, False, "34.0 GB"),
    ],
)
def test_a_gguf_model_is_measured_as_it_will_be_held(file_gb, settings, on_gpu, expected):
    size, config = GgufSize(file_gb * 10**9, parameters=32 * 10**9), EngineConfig(**settings)
    check_file_fits(size, config, 128 * 10**9, on_gpu)
    with pytest.raises(ModelLoadError, match=expected):
        check_file_fits(size, config, 17 * 10**9, on_gpu)


@pytest.mark.parametrize(
    ("name", "file_gb", "held_gb"),
    [
        ("Q2_K", 12.3, 12.3),
        ("UD-IQ1_S", 7.7, 34),
        ("IQ2_XS", 10, 15.2),
        ("iq3_s", 14.4, 18),
        ("MXFP4_MOE", 17.5, 17.5),
        ("IQ4_XS", 17.7, 17.7),
        ("Q4_K_M", 19.8, 19.8),
    ],
)
def test_a_type_that_is_widened_counts_as_it_is_held_even_if_the_hub_gives_no_count(name, file_gb, held_gb):
    for parameters, error in [(32 * 10**9, 0), (0, 0.1)]:
        _, held = GgufSize(int(file_gb * 1e9), parameters, f"Qwen3-32B-{name}.gguf").held
        assert held == pytest.approx(held_gb * 1e9, rel=error, abs=1)
