"""Qwen3.5 against transformers: its layouts, its files, its shards, and the config keys that are refused."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader, dequantize
from safetensors.torch import load_file

from support.checkpoints import (
    END_OF_TEXT,
    HYBRID,
    copy_checkpoint,
    edit_json,
    edit_tensors,
    publish_hybrid,
    rounded_checkpoint,
    write_checkpoint,
)
from support.gguf_files import write_gguf
from support.logits import assert_same_logits, our_logits
from support.oracle import TOLERANCE, random_tokens, reference_logits, reference_model
from support.ranks import on_every_rank
from vsgl import Engine, InvalidRequestError, ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import count_parameters
from vsgl.kernels.batch import Batch
from vsgl.protocol.messages import Row
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc import pool_sizes
from vsgl.worker_proc.choices import CPU
from vsgl.worker_proc.startup import load_model

TOKENS = random_tokens(90, seed=1)
FLOATS = {"": "F32"}


@pytest.fixture(params=["tiny_hybrid", "tiny_hybrid_moe"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_text_only_checkpoint_has_transformers_logits(either):
    assert_same_logits(either)
    counted = sum(weight.numel() for weight in reference_model(either).parameters())
    assert count_parameters(Checkpoint(either).spec) == pytest.approx(counted, rel=0.02)


def test_the_published_layout_has_the_same_logits_and_no_warning(either, tmp_path):
    published = publish_hybrid(either, tmp_path)
    assert_same_logits(published, either)
    assert Checkpoint(published).eos_ids == {END_OF_TEXT}
    assert not Checkpoint(published).warnings


def test_a_fine_tune_may_repeat_the_prefix_of_its_names(tiny_hybrid, tmp_path):
    saved = load_file(publish_hybrid(tiny_hybrid, tmp_path) / "model.safetensors")
    nested = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in saved.items()}
    assert_same_logits(edit_tensors(tmp_path, dict.fromkeys(saved) | nested), tiny_hybrid)


def test_the_first_tokens_still_count_through_the_state_alone(tiny_hybrid):
    """This checks the tests' model. If its heads forgot quickly, a state that was lost would not show."""
    first_layer = reference_model(tiny_hybrid).model
    with torch.inference_mode():
        ours, other = (
            first_layer(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1][0, -1]
            for tokens in (TOKENS, [5] * 10 + TOKENS[10:])
        )
    assert (ours - other).abs().max() > 30 * TOLERANCE


def test_yarn_turns_the_same_part_of_each_head_and_the_head_may_be_tied(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "partial_rotary_factor": 0.5}
    changes = {"rope_parameters": HYBRID["rope_parameters"] | yarn, "tie_word_embeddings": True}
    text_only = write_checkpoint(tmp_path / "text", **HYBRID | changes)
    assert_same_logits(publish_hybrid(text_only, tmp_path / "published"), text_only)


def test_the_triton_backend_has_the_same_logits(tiny_hybrid):
    pytest.importorskip("triton")
    logits = our_logits(tiny_hybrid, TOKENS[:26], "triton")
    torch.testing.assert_close(logits, reference_logits(tiny_hybrid, TOKENS[:26]), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_16_bit_arithmetic_stays_close(tiny_hybrid, backend):
    expected = reference_logits(tiny_hybrid, TOKENS)
    assert (our_logits(tiny_hybrid, TOKENS, backend, "bfloat16") - expected).norm() < 0.05 * expected.norm()


def test_int4_gives_the_logits_of_the_rounded_weights(tiny_hybrid, tmp_path):
    expected = reference_logits(rounded_checkpoint(tiny_hybrid, tmp_path, 4), TOKENS)
    torch.testing.assert_close(our_logits(tiny_hybrid, TOKENS, quantization="int4"), expected, atol=TOLERANCE, rtol=0)


def test_block_fp8_gives_the_logits_of_its_widened_weights(tiny_hybrid_moe, tmp_path):
    narrow, wide = {}, {}
    for name, weight in load_file(tiny_hybrid_moe / "model.safetensors").items():
        if "_proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            scales = (0.5 + torch.rand(-(-len(weight) // 32), weight.shape[1] // 32)) / 100
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight)]
            narrow |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            wide[name] = narrow[name].float() * spread
    ours = edit_tensors(copy_checkpoint(tiny_hybrid_moe, tmp_path / "fp8"), narrow)
    edit_json(ours / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_same_logits(ours, edit_tensors(copy_checkpoint(tiny_hybrid_moe, tmp_path / "wide"), wide))


def test_a_gguf_file_has_the_logits_of_its_checkpoint(either, tmp_path):
    assert_same_logits(write_gguf(either, tmp_path / "model.gguf", FLOATS), either)


def test_a_gguf_file_may_start_with_attention(tmp_path):
    layer_types = ["full_attention", "linear_attention", "linear_attention"]
    folder = write_checkpoint(tmp_path / "model", **HYBRID | {"layer_types": layer_types})
    metadata = {"qwen35.attention.recurrent_layers": [False, True, True]}
    assert_same_logits(write_gguf(folder, tmp_path / "model.gguf", FLOATS, metadata), folder)


def test_a_quantised_gguf_file_has_the_logits_of_its_dequantised_tensors(tiny_hybrid_moe, tmp_path):
    narrow = write_gguf(tiny_hybrid_moe, tmp_path / "narrow.gguf", {"attn_qkv": "Q4_0", "": "Q8_0"})
    tensors = {tensor.name: dequantize(tensor.data, tensor.tensor_type) for tensor in GGUFReader(narrow).tensors}
    wide = write_gguf(tiny_hybrid_moe, tmp_path / "wide.gguf", FLOATS, tensors=tensors)
    torch.testing.assert_close(our_logits(narrow, TOKENS), our_logits(wide, TOKENS, "torch"), atol=TOLERANCE, rtol=0)


def test_a_newer_gguf_file_has_merged_tensors_a_list_of_its_layers_and_an_mtp_block(tiny_hybrid, tmp_path):
    plain = write_gguf(tiny_hybrid, tmp_path / "plain.gguf", FLOATS)
    stored = {tensor.name: np.array(tensor.data) for tensor in GGUFReader(plain).tensors}
    tensors = {"blk.3.nextn.enorm.weight": np.ones(96, np.float32)}
    for layer in (0, 2):
        for merged, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            tensors |= dict.fromkeys(names)
            tensors[f"blk.{layer}.{merged}.weight"] = np.concatenate([stored[name] for name in names])
    metadata = {
        "qwen35.block_count": 4,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.full_attention_interval": 4,
        "qwen35.attention.recurrent_layers": [True, False, True, False],
    }
    assert_same_logits(write_gguf(tiny_hybrid, tmp_path / "new.gguf", FLOATS, metadata, tensors), tiny_hybrid)


def test_ollamas_own_file_has_a_list_of_kv_heads_and_holds_the_vision_tower(either, tmp_path):
    plain = GGUFReader(write_gguf(either, tmp_path / "plain.gguf", FLOATS))
    tensors = dict.fromkeys(["v.blk.0.attn_q.weight", "v.merger.norm.bias", "mtp.norm.weight"], np.ones(8, np.float32))
    for tensor in plain.tensors:
        if tensor.name.endswith("ssm_dt.bias"):
            tensors |= {tensor.name: None, tensor.name.removesuffix(".bias"): np.array(tensor.data)}
    architecture = plain.fields["general.architecture"].contents()
    own = {"attention.head_count_kv": [0, 2, 0], "full_attention_interval": None, "ssm.v_head_reordered": True}
    own |= dict.fromkeys(["mrope_sections", "rope.mrope_section", "rope.dimension_sections"], (2, 1, 1))
    own |= {"rope.mrope_interleaved": True, "vision.block_count": 1, "image_token_id": 5, "vision_end_token_id": 6}
    own |= {"feed_forward_length": 0} if architecture == "qwen35moe" else {}
    metadata = {f"{architecture}.{key}": list(one) if isinstance(one, tuple) else one for key, one in own.items()}
    metadata["tokenizer.ggml.eos_token_ids"] = [2, 77]
    path = write_gguf(either, tmp_path / "sha256-0a1b", FLOATS, metadata, tensors)
    assert_same_logits(path, either)
    assert 77 in Checkpoint(path).eos_ids
    metadata[f"{architecture}.ssm.v_head_reordered"] = False
    with pytest.raises(ModelLoadError, match="v_head_reordered False is not supported"):
        our_logits(write_gguf(either, tmp_path / "other.gguf", FLOATS, metadata, tensors), TOKENS)


@pytest.mark.parametrize(("ranks", "as_gguf"), [(2, False), (4, False), (2, True), (3, True)])
def test_ranks_that_cut_between_the_value_heads_of_one_key_head_agree(tiny_hybrid_moe, tmp_path, ranks, as_gguf):
    path = write_gguf(tiny_hybrid_moe, tmp_path / "model.gguf", FLOATS) if as_gguf else tiny_hybrid_moe
    config = EngineConfig(backend="torch", device="cpu", dtype="float32", tp=ranks, kv_cache_tokens=160)

    def logits(group):
        model, _ = load_model(config, Checkpoint(path), CPU, group)
        batch = Batch.of([Row(0, "prefill", 0, TOKENS, list(range(6)), True)])
        return model.logits(model.forward(batch, model.new_cache(6), model.new_states(1)))

    expected = reference_logits(tiny_hybrid_moe, TOKENS)
    torch.testing.assert_close(on_every_rank(ranks, logits)[0], expected, atol=TOLERANCE, rtol=0)


def test_a_row_has_the_same_bits_in_any_chunks_beside_any_others_and_from_any_stored_state(tiny_hybrid):
    model, _ = load_model(EngineConfig(backend="cpu", device="cpu"), Checkpoint(tiny_hybrid))
    cache, states = model.new_cache(12), model.new_states(92)

    def run(start, end, slots, others=()):
        row = Row(0, "prefill", start, TOKENS[start:end], list(range(6)), True, states=slots)
        return model.forward(Batch.of([*others, row]), cache, states)[start - end :]

    whole = run(0, 90, {position: position for position in range(1, 91)})
    other = Row(1, "prefill", 0, TOKENS[::-1][:7], [6], True, states={7: 91})
    for start, end in [(1, 2), (2, 40), (47, 48), (48, 90)]:
        assert torch.equal(run(start, end, {start: start, end: 0}, [other]), whole[start:end])
    in_place = [run(start, start + 1, {start: 5, start + 1: 5}) for start in range(5, 12)]
    assert torch.equal(torch.cat(in_place), whole[5:12])
    with pytest.raises(IndexError, match="state slot 92"):
        run(0, 1, {1: 92})


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_slots_that_are_released_are_zeros_again_and_the_others_stay(tiny_hybrid, backend):
    model, _ = load_model(EngineConfig(backend=backend, device="cpu"), Checkpoint(tiny_hybrid))
    states = model.new_states(3)
    memory = getattr(states.pool, "tensor", states.pool).fill_(1)
    states.release([1])
    assert memory[:, [0, 2]].all() and memory[:, 1].mean() < 0.25


def test_states_take_at_most_half_of_the_pools_memory(tiny_hybrid, monkeypatch):
    slot_bytes = 2 * 4 * (3 * (2 * 2 * 48 + 6 * 32) + 6 * 48 * 32)
    page_bytes = 16 * 2 * 2 * 32 * 4

    def sizes(free):
        monkeypatch.setattr(pool_sizes, "free_memory", lambda: free)
        _, info = load_model(EngineConfig(backend="torch", device="cpu", dtype="float32"), Checkpoint(tiny_hybrid))
        return info.cache_size("state"), info.pages

    assert sizes(40 * slot_bytes) == (10, 10 * slot_bytes // page_bytes)
    assert sizes(10**12)[0] == 2 * 64 + 64 and sizes(4 * slot_bytes) == (3, 1)
    with pytest.raises(ModelLoadError, match="is free beside the recurrent states"):
        sizes(3 * slot_bytes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}, "layer_types"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer_types has 2 entries"),
        ({"layer_types": ["linear_attention"] * 3}, "no full_attention layer"),
        ({"layer_types": None}, "no full_attention layer"),
        ({"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ({"linear_key_head_dim": 20}, "linear_key_head_dim"),
        ({"linear_num_value_heads": 5}, "does not divide linear_num_value_heads"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "gives RoPE 3 of a head's elements"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_key(tiny_hybrid, tmp_path, changes, message):
    edit_json(copy_checkpoint(tiny_hybrid, tmp_path) / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=message):
        _ = Checkpoint(tmp_path).spec


def test_more_ranks_than_recurrent_heads_are_refused(tiny_hybrid, tmp_path):
    edit_json(copy_checkpoint(tiny_hybrid, tmp_path) / "config.json", linear_num_value_heads=2)
    with pytest.raises(InvalidRequestError, match="--tp is 3, but the model has 2 recurrent heads"):
        Engine(tmp_path, tp=3)


def test_qwen2_loads_from_gguf_with_its_biases(tmp_path):
    folder = write_checkpoint(tmp_path, model_type="qwen2")
    assert_same_logits(write_gguf(folder, tmp_path / "model.gguf", FLOATS), folder)
