"""Whole rows of logits against transformers, for each way that a checkpoint can be written."""

from functools import partial
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.checkpoints import (
    MOE,
    QWEN,
    ROWS,
    SMOLLM,
    copy_checkpoint,
    edit_json,
    real_model,
    rounded_checkpoint,
    write_checkpoint,
)
from support.diffusion import write_diffusion
from support.logits import assert_same_logits, our_logits
from support.oracle import TOLERANCE, random_tokens, reference_logits
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.cpu.vector.target import Isa
from vsgl.kernels.precision import Precision
from vsgl.qwen3.weights import Weights
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc import choices, devices
from vsgl.worker_proc.startup import load_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "untied": {},
    "tied": {"tie_word_embeddings": True},
    "shards": {"save": {"max_shard_size": "100KB"}},
    "fp16": {"dtype": torch.float16},
    "fp32 and odd sizes": {"dtype": torch.float32, "hidden_size": 72, "head_dim": 20, "intermediate_size": 45},
    "yarn": {"rope_parameters": YARN | {"rope_theta": 1e6}},
    "yarn, tuned": {"rope_parameters": YARN | {"rope_theta": 1e4, "attention_factor": 1.3, "truncate": False}},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "moe": MOE,
    "moe, fused experts": MOE | {"save": {"save_original_format": False}},
    "moe, every other layer": MOE | {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": False},
    "qwen2": {"model_type": "qwen2"},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "llama 3": {"model_type": "llama", "rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    assert_same_logits(write_checkpoint(tmp_path, **VARIANTS[variant]))


@pytest.mark.parametrize(("bits", "backend"), [(8, "torch"), (4, "torch"), (8, "cpu"), (4, "cpu")])
def test_quantised_logits_match_transformers_on_the_rounded_weights(tiny_moe, tmp_path, bits, backend):
    tokens = random_tokens(90, seed=1)
    expected = reference_logits(rounded_checkpoint(tiny_moe, tmp_path, bits), tokens)
    logits = our_logits(tiny_moe, tokens, backend, quantization=f"int{bits}")
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


def test_8_bit_inputs_add_little_to_the_error_of_4_bit_weights(tiny, tmp_path):
    tokens = random_tokens(90, seed=1)
    exact, expected = (reference_logits(folder, tokens) for folder in (tiny, rounded_checkpoint(tiny, tmp_path, 4)))
    rounded_inputs = our_logits(tiny, tokens, dtype="float16", quantization="int4")
    assert 0 < (rounded_inputs - expected).norm() < (exact - expected).norm() / 8


@pytest.mark.parametrize("fused", [False, True])
def test_block_fp8_gives_the_logits_of_its_widened_weights(tmp_path, fused):
    ours = write_checkpoint(tmp_path / "fp8", **MOE, save={"save_original_format": not fused})
    theirs = copy_checkpoint(ours, tmp_path / "wide")
    narrow, wide = (load_file(ours / "model.safetensors") for _ in range(2))
    for name in [name for name in wide if "_proj" in name]:
        *experts, rows, columns = wide[name].shape
        scales = (0.5 + torch.rand(*experts, -(-rows // 32), -(-columns // 64))) / 100
        spread = scales.repeat_interleave(32, -2).repeat_interleave(64, -1)[..., :rows, :columns]
        narrow[name], narrow[f"{name}_scale_inv"] = (wide[name] / spread).to(torch.float8_e4m3fn), scales
        wide[name] = narrow[name].float() * spread
    save_file(narrow, ours / "model.safetensors")
    save_file(wide, theirs / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelLoadError, match="weight_block_size"):
        our_logits(ours, [1] * 30)
    edit_json(ours / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 64]})
    assert_same_logits(ours, theirs)
    name, part = "model.layers.0.self_attn.o_proj.weight", (range(40, 90), range(100, 200))  # A rank's share.
    assert torch.equal(Weights(Checkpoint(ours), Precision()).read(name, [96, 256], *part), wide[name][40:90, 100:200])


@pytest.mark.parametrize("name", [SMOLLM, QWEN])
def test_logits_match_transformers_on_real_weights(name):
    assert_same_logits(real_model(name))


def test_published_spelling_of_the_config_gives_the_same_logits(tmp_path):
    saved = write_checkpoint(tmp_path / "saved", **VARIANTS["yarn"])
    published = copy_checkpoint(saved, tmp_path / "published")
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    changes = {"rope_theta": 1e6, "rope_scaling": scaling, "torch_dtype": "bfloat16", "max_position_embeddings": 300}
    edit_json(published / "config.json", rope_parameters=None, dtype=None, **changes)
    assert_same_logits(published, reference=saved)
    assert Checkpoint(published).spec.context_length == 1024


def test_both_layouts_and_spellings_of_experts_are_really_covered(tmp_path):
    fused = write_checkpoint(tmp_path / "fused", **VARIANTS["moe, fused experts"])
    apart = write_checkpoint(tmp_path / "apart", **MOE)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(fused / "model.safetensors")
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in load_file(apart / "model.safetensors")
    edit_json(fused / "config.json", num_experts=None, num_local_experts=8)
    edit_json(apart / "config.json", num_experts=8, num_local_experts=None)
    tokens = random_tokens(30, seed=0)
    assert torch.equal(our_logits(fused, tokens), our_logits(apart, tokens))


@pytest.fixture
def dot_products(monkeypatch):
    """Choose the types of a CPU with or without dot products. The kernels emulate any that the host lacks."""

    def install(present):
        isa = Isa(is_x86=True, features=frozenset(["+avx512bf16", "+sse4a", "+avx512vnni"] if present else []))
        monkeypatch.setattr(choices, "make_kernels", partial(devices.make_kernels, isa=isa))

    return install


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_16_bit_settings_stay_near_fp32(tiny, dot_products, backend, dtype):
    dot_products(False)
    tokens = random_tokens(60, seed=2)
    expected = reference_logits(tiny, tokens)
    error = (our_logits(tiny, tokens, backend, dtype) - expected).norm() / expected.norm()
    # Rounding to 11 bits, or to 8 where torch computes in bf16, over a few dozen operations.
    assert 0 < error < (0.05 if (backend, dtype) == ("torch", "bfloat16") else 0.005)


@torch.inference_mode()
def stock_bf16_logits(folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model(torch.tensor([tokens])).logits[0].float()


def test_bf16_dot_products_are_nearer_to_fp32_than_transformers_in_bf16(tiny, dot_products):
    tokens = random_tokens(60, seed=2)
    expected = reference_logits(tiny, tokens)
    errors = []
    for present in (False, True):
        dot_products(present)
        errors.append((our_logits(tiny, tokens, dtype="auto") - expected).norm())
    assert errors[0] < errors[1] < (stock_bf16_logits(tiny, tokens) - expected).norm()


def test_float32_rounds_no_more_on_a_cpu_with_dot_products(tiny, dot_products):
    tokens = random_tokens(60, seed=2)
    for quantization in (None, "int8"):
        dot_products(False)
        without = our_logits(tiny, tokens, quantization=quantization)
        dot_products(True)
        assert torch.equal(our_logits(tiny, tokens, quantization=quantization), without)


@pytest.mark.slow
def test_dot_products_keep_the_quality_of_real_weights(dot_products):
    folder = real_model(SMOLLM)
    tokens = AutoTokenizer.from_pretrained(folder).encode(" ".join(topics["objects"].split()))[:512]
    truth = reference_logits(folder, tokens).log_softmax(-1)

    def mean_kl(logits):
        return (truth.exp() * (truth - logits.log_softmax(-1))).sum(-1).mean()

    dot_products(True)
    assert mean_kl(our_logits(folder, tokens, dtype="auto")) < mean_kl(stock_bf16_logits(folder, tokens))
    assert mean_kl(our_logits(folder, tokens, dtype="auto", quantization="int8")) < 0.005


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}, "longrope"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": None}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_experts": 2, "num_experts_per_tok": 3}, "more than the 2 experts"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2\."),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \[200, 96\], but config.json implies \[100, 96\]"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(tiny, tmp_path, changes, named):
    edit_json(copy_checkpoint(tiny, tmp_path) / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=named):
        load_model(EngineConfig(), Checkpoint(tmp_path))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_cut_off_file_is_named(tiny, tmp_path, file):
    path = copy_checkpoint(tiny, tmp_path) / file
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelLoadError, match=file):
        load_model(EngineConfig(), Checkpoint(tmp_path))


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_checkpoint(tmp_path, **VARIANTS["shards"]).glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelLoadError, match=shard.name):
        load_model(EngineConfig(), Checkpoint(tmp_path))


def test_weights_that_cannot_be_read_are_named(tiny, tmp_path):
    path = copy_checkpoint(tiny, tmp_path) / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(tiny / path.name).items()}, path)
    with pytest.raises(ModelLoadError, match="is stored as I8; vsgl reads BF16"):
        load_model(EngineConfig(), Checkpoint(tmp_path))
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match=r"no \.safetensors file"):
        load_model(EngineConfig(), Checkpoint(tmp_path))
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(ModelLoadError, match=r"index\.json has no 'weight_map"):
        load_model(EngineConfig(), Checkpoint(tmp_path))


def test_llada_may_give_its_mlps_width_as_a_ratio_and_must_have_a_mask(tmp_path):
    folder = write_diffusion("llada", tmp_path)
    edit_json(folder / "config.json", mlp_hidden_size=None, mlp_ratio=3, mask_token_id=ROWS)
    assert Checkpoint(folder).spec.layers[0].mlp.width == 3 * 96
    with pytest.raises(ModelLoadError, match=f"needs a mask_token_id below {ROWS}"):
        load_model(EngineConfig(), Checkpoint(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelLoadError, match=r"cannot read .*tokenizer\.json"):
        load_model(EngineConfig(), Checkpoint(folder))
