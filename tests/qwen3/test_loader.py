"""Every tensor of a checkpoint is read, known to be harmless, or named. And loading says how far it has come."""

import json
import logging
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import MOE, ROWS, copy_checkpoint, edit_json, edit_tensors, write_checkpoint
from support.diffusion import write_diffusion
from support.logits import assert_same_logits
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.qwen3.loader.decoder import Loader
from vsgl.runtime import progress
from vsgl.runtime.config import EngineConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
EXTRA = torch.ones(4)


def load(folder, rank=0, bar=False, **settings):
    """One rank's decoder. Loading needs no collective, so the other ranks need not exist."""
    config = EngineConfig(**settings)
    kernels = TorchKernels(torch.device("cpu"), Precision(quantization=config.quantization))
    group = SimpleNamespace(rank=rank, size=config.ranks)
    return Loader(Checkpoint(folder), kernels, group, config).decoder(progress=bar)


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.name == "vsgl" and record.levelname == "WARNING"]


def test_qwen2_relabelled_as_llama_is_refused_for_its_biases(tmp_path):
    edit_json(write_checkpoint(tmp_path, model_type="qwen2") / "config.json", model_type="llama")
    with pytest.raises(ModelLoadError, match=r"layers\.0\.self_attn\.k_proj\.bias, .*q_proj\.bias, .*v_proj\.bias"):
        load(tmp_path)


def test_qwen3_relabelled_as_llama_is_refused_for_its_qk_norm(tiny, tmp_path):
    edit_json(copy_checkpoint(tiny, tmp_path) / "config.json", model_type="llama")
    with pytest.raises(ModelLoadError, match=r"layers\.0\.self_attn\.k_norm\.weight"):
        load(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.shared_expert.up_proj.weight",
        "model.layers.0.mlp.experts.8.up_proj.weight",
        "model.layers.1.mlp.experts.1.up_proj.weight",  # This layer is dense.
        "model.layers.2.self_attn.q_proj.weight_scale_inv",  # Its weight is not FP8.
        "model.layers.3.input_layernorm.weight",
        "model.layers.10.input_layernorm.weight",
    ],
)
def test_every_rank_refuses_a_layers_tensor_that_none_reads(tiny_moe, tmp_path, name):
    edit_tensors(copy_checkpoint(tiny_moe, tmp_path), {name: EXTRA})
    for rank in range(2):
        with pytest.raises(ModelLoadError, match=re.escape(name)):
            load(tmp_path, rank, ep=2)


def test_the_rank_that_holds_an_expert_answers_for_its_tensors(tmp_path):
    write_checkpoint(tmp_path, **MOE | {"num_experts": 12})
    edit_tensors(tmp_path, {"model.layers.0.mlp.experts.10.up_proj.bias": EXTRA})
    load(tmp_path, 1, ep=2)
    with pytest.raises(ModelLoadError, match=r"experts\.10\.up_proj\.bias"):
        load(tmp_path, 0, ep=2)


@pytest.mark.parametrize("fused", [False, True])
def test_no_rank_of_any_split_complains_of_a_whole_fp8_checkpoint(tmp_path, caplog, fused):
    write_checkpoint(tmp_path, **MOE, save={"save_original_format": not fused})
    changes = {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if "_proj" in name:
            changes[name] = weight.to(torch.float8_e4m3fn)
            changes[f"{name}_scale_inv"] = torch.ones(*weight.shape[:-2], 1, 1)
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [512, 512]})
    for tp, ep in [(3, 1), (4, 2), (8, 8)]:
        for rank in range(tp):
            load(tmp_path, rank, tp=tp, ep=ep)
    assert not warnings_in(caplog)

    # Both layouts at once: only one of them can be the model.
    other_layout = "model.layers.0.mlp.experts.1.up_proj.weight" if fused else "model.layers.0.mlp.experts.down_proj"
    with pytest.raises(ModelLoadError, match=re.escape(other_layout)):
        load(edit_tensors(tmp_path, {other_layout: EXTRA}), ep=2)


def test_llada_is_accounted_for_under_its_own_names(tmp_path, caplog):
    folder = write_diffusion("llada", tmp_path)
    load(folder)
    assert not warnings_in(caplog)
    with pytest.raises(ModelLoadError, match=r"blocks\.1\.attn_norm\.bias"):
        load(edit_tensors(folder, {"model.transformer.blocks.1.attn_norm.bias": EXTRA}))


def test_layers_past_the_last_are_refused_unless_they_are_an_mtp_head(tiny, tmp_path, caplog):
    edit_json(copy_checkpoint(tiny, tmp_path) / "config.json", num_hidden_layers=1, layer_types=None)
    with pytest.raises(ModelLoadError, match=r"config\.json gives 1 layers.*model\.layers\.1\..* and 8 more"):
        load(tmp_path)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert_same_logits(tmp_path)
    assert not warnings_in(caplog)


def test_harmless_tensors_are_skipped_and_others_outside_the_layers_are_refused(tiny, tmp_path, caplog):
    harmless = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.1.self_attn.rotary_emb.cos_cached",
        "model.layers.1.self_attn.k_scale",
        "model.layers.1.mlp.up_proj.input_scale",
        "model.rotary_emb.inv_freq",
        "model.visual.blocks.0.attn.qkv.weight",
        "vision_tower.vision_model.encoder.layers.0.mlp.fc1.bias",
        "mtp.layers.0.mlp.up_proj.weight",
        "v_head.summary.weight",
    ]
    edit_tensors(copy_checkpoint(tiny, tmp_path), dict.fromkeys(harmless, EXTRA))
    assert_same_logits(tmp_path, reference=tiny)
    assert not warnings_in(caplog)
    edit_tensors(tmp_path, {"lm_head.bias": EXTRA, "model.norm.bias": EXTRA})
    for rank in range(2):
        with pytest.raises(ModelLoadError, match=r"has lm_head\.bias, model\.norm\.bias, for which"):
            load(tmp_path, rank, tp=2)


def test_a_tensor_in_two_files_is_refused_unless_the_index_chooses(tiny, tmp_path):
    folder = copy_checkpoint(tiny, tmp_path)
    save_file({HEAD: torch.zeros(ROWS, 96), "mtp.weight": EXTRA}, folder / "tuned.safetensors")
    with pytest.raises(ModelLoadError, match=r"lm_head\.weight is in both model\.safetensors and tuned\.safetensors"):
        load(folder)
    files = dict.fromkeys(load_file(tiny / "model.safetensors"), "model.safetensors")
    index = {"weight_map": files | {"mtp.weight": "tuned.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same_logits(folder, reference=tiny)


@pytest.mark.parametrize("saved", ["the same head", "the same head in fp32", "only the head", "another head"])
def test_a_tied_config_gives_transformers_logits_and_holds_equal_matrices_once(tmp_path, caplog, monkeypatch, saved):
    monkeypatch.setattr("vsgl.qwen3.loader.vocabulary.COMPARED_ROWS", 100)
    embedding = load_file(write_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors")[EMBEDDING]
    changes = {
        "the same head": {HEAD: embedding},
        "the same head in fp32": {HEAD: embedding.float()},
        "only the head": {HEAD: embedding, EMBEDDING: None},
        "another head": {HEAD: torch.cat([embedding[:-1], -embedding[-1:]])},  # Only the last row differs.
    }
    model = load(edit_tensors(tmp_path, changes[saved]))
    assert (model.lm_head is model.embedding) == (saved != "another head")
    load(tmp_path, rank=1, tp=2)  # Only the first rank warns.
    assert len(warnings_in(caplog)) == (saved == "another head")
    assert_same_logits(tmp_path)


def test_a_slow_load_logs_a_few_lines_from_one_rank(tmp_path, caplog, monkeypatch):
    write_checkpoint(tmp_path, num_hidden_layers=30, hidden_size=16)
    caplog.set_level(logging.INFO, "vsgl")
    load(tmp_path)
    assert caplog.messages[-1] == "loading the weights"
    caplog.clear()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for rank in range(2):
        load(tmp_path, rank, tp=2, quantization="int4")
    doing = "loading the weights and quantising them to int4"
    assert caplog.messages == [doing, *(f"{doing}: {done} of 30 layers" for done in range(3, 30, 3))]


def test_a_terminal_gets_a_bar(tiny, capsys):
    load(tiny, bar=True)
    assert "0/2" in capsys.readouterr().err


def test_a_rank_with_no_expert_leaves_the_fused_tensors_to_the_others(tmp_path):
    two_experts = MOE | {"num_experts": 2, "num_experts_per_tok": 1}
    folder = write_checkpoint(tmp_path, **two_experts, save={"save_original_format": False})
    assert len(load(folder, rank=2, tp=3, ep=3).layers) == MOE["num_hidden_layers"]
