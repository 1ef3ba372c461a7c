"""Mistral, Gemma and gpt-oss against transformers, from folders and from GGUF, at four times the window's length."""

import json

import jinja2
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import ROWS, copy_checkpoint, edit_json, edit_tensors
from support.logits import assert_same_logits, our_logits
from support.oracle import TOLERANCE, random_tokens, reference_logits
from support.windowed import FULL, SHAPES, SLIDING, with_mxfp4_experts, write_windowed, write_windowed_gguf
from vsgl import ModelLoadError
from vsgl.checkpoint.card import read_card
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.families import parse_config
from vsgl.checkpoint.footprint import bytes_per_weight, count_parameters
from vsgl.kernels.batch import Batch
from vsgl.launcher.serve.memory import need_of
from vsgl.protocol.messages import Row
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

TOKENS = random_tokens(90, seed=1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_windowed(tmp_path_factory.mktemp(name), name) for name in SHAPES}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", SHAPES)
def test_a_folder_and_its_gguf_file_give_transformers_logits(folders, tmp_path, name):
    assert_same_logits(folders[name])
    assert_same_logits(write_windowed_gguf(folders[name], tmp_path / "model.gguf"), folders[name])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"query_pre_attn_scalar": 50, "layer_types": [FULL] * 3}),
        ("gemma4-moe", {"model_type": "gemma4_unified_text", "enable_moe_block": False}),
    ],
)
def test_other_shapes_give_transformers_logits(tmp_path, name, changes):
    assert_same_logits(write_windowed(tmp_path, name, **changes))


@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_layers_that_share_kv_run_only_for_the_outputs_and_a_pass_may_pause_before_them(folders, backend, caplog):
    folder = folders["gemma4-small"]
    model, info = load_model(EngineConfig(device="cpu", dtype="float32", backend=backend), Checkpoint(folder))
    assert info.layering.layers == 4
    assert ("Triton has no kernel" in caplog.text) == (backend == "triton")
    cache = model.new_cache(6)
    first, rest = (
        Row(0, "prefill", 0, TOKENS, [*range(6)], True, first_layer=a, end_layer=b) for a, b in [(0, 2), (2, None)]
    )
    hidden = model.forward(Batch.of([rest], [40, 89]), cache, residual=model.forward(Batch.of([first]), cache))
    torch.testing.assert_close(model.logits(hidden), reference_logits(folder, TOKENS)[[40, 89]], atol=TOLERANCE, rtol=0)


def test_mxfp4_experts_are_read_with_no_loss_from_both_formats(folders, tmp_path):
    floats = copy_checkpoint(folders["gpt-oss"], tmp_path / "floats")
    packed = with_mxfp4_experts(floats, tmp_path / "packed")
    assert_same_logits(packed, floats)
    assert_same_logits(write_windowed_gguf(floats, tmp_path / "model.gguf", experts="MXFP4"), floats)
    spec = Checkpoint(packed).spec
    size = count_parameters(spec) * bytes_per_weight(spec, EngineConfig(), on_gpu=False)
    assert size == pytest.approx((packed / "model.safetensors").stat().st_size, rel=0.03)


@pytest.mark.parametrize(
    ("name", "prefix", "others"),
    [
        ("gemma3", "language_model.model.", ["vision_tower.vision_model.x", "multi_modal_projector.x"]),
        ("gemma4-small", "model.language_model.", ["model.audio_tower.x", "model.embed_vision.x"]),
    ],
)
def test_the_published_layout_has_the_decoder_beside_towers_and_older_keys(folders, tmp_path, name, prefix, others):
    copy_checkpoint(folders[name], tmp_path)
    text = config_of(tmp_path)
    if name == "gemma3":
        rope = text.pop("rope_parameters")[FULL]
        text |= {"layer_types": None, "sliding_window_pattern": 2, "rope_scaling": rope, "rope_local_base_freq": 1e4}
    else:
        text |= {"per_layer_config": None, "global_head_dim": 64, "use_bidirectional_attention": "vision"}
        others = [*others, f"{prefix}layers.5.self_attn.k_proj.weight"]
    outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_soft_tokens": 280}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    tensors = {
        own.replace("model.", prefix, 1): one for own, one in load_file(folders[name] / "model.safetensors").items()
    }
    save_file(tensors | {own: torch.ones(2) for own in others}, tmp_path / "model.safetensors")
    assert torch.equal(our_logits(tmp_path, TOKENS), our_logits(folders[name], TOKENS))
    edit_tensors(tmp_path, {f"{prefix}layers.0.self_attn.q_proj.bias": torch.ones(256)})
    with pytest.raises(ModelLoadError, match="has no place"):
        our_logits(tmp_path, TOKENS)


def test_what_a_gemma_3_file_leaves_out_is_told_by_its_size(folders, tmp_path):
    def spec(**keys):
        without = ("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon", "rope.freq_base")
        return Checkpoint(write_windowed_gguf(folders["gemma3"], tmp_path / "model.gguf", without=without, **keys)).spec

    ollamas = spec(**{"block_count": 62, "rope.global.freq_base": 1e6})
    assert (ollamas.rope.factor, ollamas.logit_cap, ollamas.layers[0].mixer.scale) == (8, None, (96 / 8) ** -0.5)
    assert spec(**{"rope.global.freq_base": 1e6}).rope.factor == 1
    assert not spec(**{"attention.sliding_window": 0}).kv_mixers(windowed=True)


def test_gpt_oss_has_its_usual_rope_if_the_config_gives_none(folders):
    raw = config_of(folders["gpt-oss"])
    published = {"rope_parameters": None, "rope_scaling": raw["rope_parameters"], "swiglu_limit": 7.0}
    assert parse_config(raw | {"rope_parameters": None}) == parse_config(raw | published) == parse_config(raw)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"layer_types": [SLIDING]}, "layer_types has 1 entries"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-small", {"num_kv_shared_layers": 5}, "no K and V to read"),
        ("gemma4-small", {"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config must be the same"),
        ("gemma4-moe", {"per_layer_config": None, "num_global_key_value_heads": 3}, "does not divide"),
        ("gemma4-moe", {"num_experts": None}, "num_experts"),
        ("gpt-oss", {"swiglu_limit": 9.0}, "swiglu_limit 9.0 is not supported"),
        ("gpt-oss", {"num_local_experts": None}, "num_local_experts"),
        ("mistral", {"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4' is not supported"),
    ],
)
def test_what_the_decoder_does_not_compute_is_refused(folders, tmp_path, name, changes, reason):
    (tmp_path / "config.json").write_text(json.dumps(config_of(folders[name])))
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=reason):
        _ = Checkpoint(tmp_path).spec


def test_a_long_context_needs_no_more_memory_for_the_layers_with_a_window(folders):
    card = read_card(folders["mistral"])
    short, long = (need_of(EngineConfig(context_length=length), card).least for length in (200, 1000))
    assert 0 < short == long < need_of(EngineConfig(context_length=1000), card, card).least


def test_ollamas_files_get_their_makers_tokenizer_and_gemma_3_a_template(folders, tmp_path):
    def read(name, own_keys, tokenizer_keys):
        path = write_windowed_gguf(folders[name], tmp_path / f"{name}.gguf", metadata=tokenizer_keys, **own_keys)
        return Checkpoint(path).format

    pieces = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * ROWS, "tokenizer.ggml.bos_token_id": 0}
    third = read("gemma3", {"rope.global.freq_base": 1e6}, pieces | {"tokenizer.chat_template": None})
    assert "Prepend" not in json.dumps(third.read_json("tokenizer.json")["normalizer"])
    template = jinja2.Template(third.read_json("tokenizer_config.json")["chat_template"][0]["template"])
    turns = [("system", "Be brief."), ("user", "Hi "), ("assistant", "Hello."), ("user", "Bye")]
    prompt = template.render(
        messages=[{"role": role, "content": text} for role, text in turns], bos_token="<bos>", add_generation_prompt=1
    )
    assert prompt == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello.<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )
    named = pieces | {"tokenizer.ggml.pre": "gemma4", "tokenizer.ggml.suppress_tokens": [7, 9000]}
    ollamas = read("gemma4-moe", {}, named)
    assert Checkpoint(ollamas.origin).suppressed_ids == [7]
    tokenizer = ollamas.read_json("tokenizer.json")
    assert tokenizer == read("gemma4-moe", {}, pieces | {"tokenizer.ggml.model": "gemma4"}).read_json("tokenizer.json")
