"""AWQ, GPTQ and compressed-tensors checkpoints, against the floats that they stand for."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import HYBRID_MOE, MOE, edit_json, edit_tensors, write_checkpoint
from support.logits import assert_same_logits, our_logits
from support.packed_checkpoints import CONFIGS, GPTQ, compressed_tensors, random_layer, write_packed
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.precision import Precision
from vsgl.kernels.quantized_weight import widen
from vsgl.qwen3.weights import Weights

O_PROJ = "model.layers.0.self_attn.o_proj"
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    widths = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2}
    return write_checkpoint(tmp_path_factory.mktemp("source"), **MOE | widths)


@pytest.mark.parametrize("name", CONFIGS)
def test_any_slice_has_exactly_the_checkpoints_values(source, tmp_path, name):
    packed, wide = write_packed(source, tmp_path, CONFIGS[name])
    weights, expected = Weights(Checkpoint(packed), Precision()), load_file(wide / "model.safetensors")
    for outputs, inputs in [(range(128), range(256)), (range(3, 70), range(96, 256)), (range(8, 9), range(20, 50))]:
        ours = widen(weights.matrix(f"{O_PROJ}.weight", [128, 256], outputs, inputs))
        assert torch.equal(ours, expected[f"{O_PROJ}.weight"][outputs][:, inputs])
    assert not weights.unread(O_PROJ)


@pytest.mark.parametrize(
    "name",
    ["awq", "gptq, desc_act", "gptq, desc_act, groups of 16", "compressed-tensors", "gptq v2, 8 bits, whole rows"],
)
def test_logits_match_transformers_on_the_same_weights(source, tmp_path, name):
    assert_same_logits(*write_packed(source, tmp_path, CONFIGS[name]))


@pytest.mark.parametrize(
    ("written", "described"),
    [
        (GPTQ, {"packing_format": "auto_round:auto_gptq", "extra_config": {"lm_head": {"bits": 16}}}),
        (GPTQ, {"backend": "auto"}),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, {"packing_format": "auto_round"}),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, {"backend": "auto_round:gptqmodel"}),
        (CONFIGS["awq"], {"packing_format": "auto_round:auto_awq"}),
    ],
)
def test_auto_round_has_the_tensors_of_other_methods(source, tmp_path, written, described):
    packed, wide = write_packed(source, tmp_path, written)
    edit_json(packed / "config.json", quantization_config=AUTO_ROUND | described)
    assert_same_logits(packed, wide)


@pytest.mark.parametrize("family", [{"model_type": "qwen2"}, HYBRID_MOE], ids=["qwen2, with its biases", "qwen3.5"])
def test_other_families_load_too(tmp_path, family):
    source = write_checkpoint(tmp_path / "source", **family | {"hidden_size": 128, "intermediate_size": 256})
    assert_same_logits(*write_packed(source, tmp_path, GPTQ | {"group_size": 32}))


def test_a_layer_may_have_more_bits_and_other_groups_than_the_config_says(source, tmp_path):
    packed, wide = write_packed(source, tmp_path, GPTQ)
    name, own = "model.layers.0.self_attn.k_proj", GPTQ | {"bits": 8, "group_size": 32}
    tensors, weight = random_layer(own, 64, 128, np.random.default_rng(1))
    edit_tensors(packed, {f"{name}.{part}": tensor for part, tensor in (tensors | {"g_idx": None}).items()})
    assert_same_logits(packed, edit_tensors(wide, {f"{name}.weight": weight}))


@pytest.mark.parametrize("width", [8, None], ids=["more bits", "floats"])
def test_experts_that_are_stored_in_different_ways_are_refused(source, tmp_path, width):
    packed, _ = write_packed(source, tmp_path, GPTQ)
    tensors, weight = random_layer(GPTQ | {"bits": 8}, 128, 128, np.random.default_rng(1))
    tensors = tensors if width else dict.fromkeys(tensors) | {"weight": weight}
    edit_tensors(packed, {f"model.layers.0.mlp.experts.3.down_proj.{part}": one for part, one in tensors.items()})
    with pytest.raises(ModelLoadError, match="quantised in different ways; use --backend torch"):
        our_logits(packed, [1] * 30)


@pytest.mark.parametrize(
    ("part", "tensor", "reason"),
    [
        ("scales", None, "o_proj is quantised, but has no matrix scales"),
        ("qzeros", None, r"has no tensor .*o_proj\.qzeros"),
        ("qweight", torch.zeros(32, 128), "qweight is stored as F32; vsgl reads I32"),
        ("qweight", torch.zeros(24, 128, dtype=torch.int32), r"qweight has shape \[24, 128\]"),
        ("g_idx", torch.full([256], 4, dtype=torch.int32), "has 4 groups, but its g_idx names others"),
        ("bias", torch.ones(128), "o_proj has a bias"),
    ],
)
def test_a_bad_tensor_is_named(source, tmp_path, part, tensor, reason):
    packed = edit_tensors(write_packed(source, tmp_path, GPTQ)[0], {f"{O_PROJ}.{part}": tensor})
    with pytest.raises(ModelLoadError, match=reason):
        our_logits(packed, [1] * 30, "torch")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ with version 'gemv' is not supported; it must be gemm"),
        (GPTQ | {"bits": 3}, "GPTQ with bits 3 is not supported; it must be 4 or 8"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format 'auto_round:llm_compressor'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "AutoRound with data_type 'mx_fp'"),
        (AUTO_ROUND | {"extra_config": {"a": {"bits": 2}}}, "AutoRound with bits 2"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "auto-round with a rotation_config"),
        (GPTQ | {"is_marlin_format": True}, "checkpoint_format 'marlin'"),
        (compressed_tensors(4, 16, "nvfp4-pack-quantized"), "format 'nvfp4-pack-quantized'"),
        (compressed_tensors(4, 32, strategy="block"), "strategy 'block'"),
        (compressed_tensors(4, 32) | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_a_scheme_that_vsgl_does_not_read_is_refused_by_name(source, tmp_path, config, reason):
    (tmp_path / "config.json").write_text((source / "config.json").read_text())
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(ModelLoadError, match=reason):
        assert Checkpoint(tmp_path).spec
