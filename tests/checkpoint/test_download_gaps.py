"""A file with a gap of zeros is refused, and a whole model that has zeros of its own is not."""

import random
import re
import shutil
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import copy_checkpoint, edit_tensors, write_checkpoint
from support.gguf_files import SHAPES, write_gguf
from support.logits import assert_same_logits, our_logits
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.precision import Precision
from vsgl.launcher.pinning import pin_checkpoints
from vsgl.qwen3.weights import Weights
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import EngineConfig


@pytest.fixture(scope="module")
def models(tiny, tiny_hybrid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaps")
    wide = write_checkpoint(folder / "wide", **SHAPES["qwen3moe"])
    return {"safetensors": tiny, "hybrid": tiny_hybrid, "gguf": write_gguf(wide, folder / "model.gguf")}


def with_zeros(model, folder, start, stop):
    """A copy of the model, and its weights file. The two places are fractions of that file."""
    copy = shutil.copy(model, folder / model.name) if model.is_file() else copy_checkpoint(model, folder)
    path = copy if model.is_file() else copy / "model.safetensors"
    data = bytearray(path.read_bytes())
    first, last = int(start * len(data)), int(stop * len(data))
    data[first:last] = bytes(last - first)
    path.write_bytes(data)
    return copy, path


def check(model):
    Weights(Checkpoint(model), Precision()).check_whole()


@pytest.mark.parametrize("name", ["safetensors", "hybrid", "gguf"])
def test_a_file_whose_second_half_is_zeros_does_not_load(models, tmp_path, name):
    model, path = with_zeros(models[name], tmp_path, 0.5, 1)
    with pytest.raises(ModelLoadError, match=f"{re.escape(str(path))} is not whole: .* download it again"):
        our_logits(model, [1] * 30, "torch")


@pytest.mark.parametrize("name", ["safetensors", "hybrid", "gguf"])
def test_a_gap_is_found_nearly_anywhere(models, tmp_path, name):
    """One that happens to begin or end with a row looks like a model's own zeros, and these rows are very short."""
    generator, found = random.Random(0), 0
    for _ in range(40):
        start = generator.uniform(0.05, 0.98)
        try:
            check(with_zeros(models[name], tmp_path, start, start + 0.02)[0])
        except ModelLoadError:
            found += 1
    assert found >= 32


@pytest.mark.parametrize("name", ["safetensors", "gguf"])
def test_a_pinned_models_gap_is_named_by_the_users_path(models, tmp_path, name):
    model, path = with_zeros(models[name], tmp_path, 0.5, 1)
    with ExitStack() as held:
        args = pin_checkpoints(ChildArgs(EngineConfig(), str(model), "", str(tmp_path)), held)
        with pytest.raises(ModelLoadError, match=f"{re.escape(str(path))} is not whole"):
            check(args.checkpoint)


def test_a_gap_within_the_last_tensor_is_found(models, tmp_path):
    with pytest.raises(ModelLoadError, match="is not whole"):
        check(with_zeros(models["gguf"], tmp_path, 0.99, 1)[0])


def test_a_norm_of_zeros_is_a_gap_unless_the_norm_adds_one(tiny, tiny_hybrid, tmp_path):
    zeros = {"model.norm.weight": torch.zeros(96)}
    check(edit_tensors(copy_checkpoint(tiny_hybrid, tmp_path / "hybrid"), zeros))
    with pytest.raises(ModelLoadError, match="is not whole"):
        check(edit_tensors(copy_checkpoint(tiny, tmp_path / "plain"), zeros))


def test_a_model_with_padded_pruned_and_switched_off_weights_loads(tiny, tmp_path):
    tensors = {name: tensor.float() for name, tensor in load_file(tiny / "model.safetensors").items()}
    tensors["lm_head.weight"][300:] = tensors["model.embed_tokens.weight"][300:] = 0
    tensors["model.layers.1.self_attn.o_proj.weight"][:] = tensors["model.layers.1.mlp.down_proj.weight"][:] = 0
    tensors["model.layers.0.mlp.up_proj.weight"][50:150] = tensors["model.layers.0.mlp.down_proj.weight"][:, 50:150] = 0
    sparse = tensors["model.layers.0.self_attn.q_proj.weight"]
    sparse[:] = 0
    sparse[10, 40] = sparse[200, 50] = 1
    assert_same_logits(edit_tensors(copy_checkpoint(tiny, tmp_path / "model"), tensors))
    check(write_gguf(tmp_path / "model", tmp_path / "model.gguf", {"": "F16"}))


def test_the_padding_between_two_tensors_is_no_row(tiny, tmp_path):
    odd = {"first.weight": torch.zeros(3001).numpy(), "second.weight": torch.ones(8).numpy() / 3}
    check(write_gguf(tiny, tmp_path / "model.gguf", {"": "F16"}, tensors=odd))
