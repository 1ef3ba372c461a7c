"""Encoders on a worker, against transformers and sentence-transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

from support.checkpoints import copy_checkpoint, edit_json, edit_tensors, write_modules
from support.encoder_worker import MEAN, expected_mean, load, pool, some_input
from support.encoders import HIDDEN, VOCABULARY, sentence_transformer, write_encoder
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.model_task import pooling_modes
from vsgl.protocol.messages import Pooling


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("bert", {}), ("xlm-roberta", {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2}), ("nomic_bert", {})],
)
def test_each_family_gives_transformers_hidden_states(tmp_path, model_type, changes):
    folder = write_encoder(tmp_path, model_type, **changes)
    inputs = [some_input(length) for length in (2, 37, 250)]
    for backend in ("cpu", "torch"):
        runner, info = load(folder, backend=backend)
        for ids, vector in zip(inputs, pool(runner, inputs), strict=True):
            np.testing.assert_allclose(vector, expected_mean(folder, ids), atol=1e-4)
    assert (info.task, info.head, info.context_length, info.embedding_size) == ("embed", "none", 256, HIDDEN)


@pytest.mark.parametrize("settings", [{}, {"quantization": "int4", "kv_cache_dtype": "int8"}], ids=str)
def test_a_vector_has_the_same_bits_alone_in_a_batch_and_layer_by_layer(tiny_bert, settings):
    runner, _ = load(tiny_bert, dtype="auto", kv_cache_tokens=2048, **settings)
    inputs = [some_input(length, seed=length) for length in (3, 200, 17, 129, 8)]
    together = pool(runner, inputs)
    for ids, vector, layered in zip(inputs, together, pool(runner, inputs, cuts=(0, 1, 2, None)), strict=True):
        assert vector.tobytes() == layered.tobytes() == pool(runner, [ids])[0].tobytes()
        expected = expected_mean(tiny_bert, ids)
        assert vector @ expected / np.linalg.norm(vector) / np.linalg.norm(expected) > 0.998


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_pairs_score_is_the_sigmoid_of_transformers_logit(tmp_path, model_type):
    folder = write_encoder(tmp_path, model_type, labels=1)
    ids = some_input(40)
    second = 12 if model_type == "bert" else None
    types = (torch.arange(40) >= (second or 40)).long()[None]
    logit = AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids]), token_type_ids=types).logits
    runner, info = load(folder)
    (score,) = pool(runner, [ids], replace(MEAN, modes=("cls",), second_text=second))
    assert score.tolist() == pytest.approx([logit.sigmoid().item()], abs=1e-5)
    assert (info.task, info.head, info.context_length) == ("rerank", "classifier", 280)


def with_dense(source, folder, modes, activation="Tanh"):
    inputs = len(modes) * HIDDEN
    dense = {
        "in_features": inputs,
        "out_features": 24,
        "activation_function": f"torch.nn.modules.activation.{activation}",
    }
    pooling = {"word_embedding_dimension": HIDDEN, "pooling_mode": modes}
    write_modules(copy_checkpoint(source, folder), Pooling=pooling, Dense=dense)
    weights = {"linear.weight": torch.randn(24, inputs) / 50, "linear.bias": torch.randn(24) / 4}
    save_file(weights, folder / "2_Dense/model.safetensors")
    return folder


def test_every_pooling_mode_and_a_dense_layer_give_sentence_transformers_vector(tiny_bert, tmp_path):
    modes = ["max", "cls", "mean", "lasttoken", "mean_sqrt_len_tokens", "weightedmean"]
    folder = with_dense(tiny_bert, tmp_path / "model", modes)
    reference = sentence_transformer(folder)
    text = "the quick brown fox is jumping"
    (tmp_path / "pinned").mkdir()
    Checkpoint(folder).write_small_files(tmp_path / "pinned")
    (tmp_path / "pinned/model.safetensors").symlink_to(folder / "model.safetensors")
    checkpoint = Checkpoint(tmp_path / "pinned")
    runner, info = load(checkpoint.folder)
    task = Pooling(modes=pooling_modes(checkpoint), normalizes=checkpoint.pooling.normalizes)
    (vector,) = pool(runner, [reference.tokenizer.encode(text)], task)
    np.testing.assert_allclose(vector, reference.encode(text), atol=1e-4)
    assert info.embedding_size == 24


def test_a_dense_layer_that_is_missing_or_of_the_wrong_shape_is_refused(tiny_bert, tmp_path):
    weights = with_dense(tiny_bert, tmp_path, ["mean"]) / "2_Dense/model.safetensors"
    save_file({"linear.weight": torch.zeros(24, 7)}, weights)
    with pytest.raises(ModelLoadError, match=r"2_Dense/model.safetensors: its weight has shape \[24, 7\]"):
        load(tmp_path)
    weights.unlink()
    with pytest.raises(ModelLoadError, match=r"reads no \.bin file"):
        load(tmp_path)


def test_a_tensor_that_a_layer_has_no_place_for_is_refused_but_a_pretraining_head_is_not(tiny_bert, tmp_path):
    load(edit_tensors(copy_checkpoint(tiny_bert, tmp_path), {"cls.predictions.bias": torch.ones(3)}))
    edit_tensors(tmp_path, {"encoder.layer.1.attention.self.distance_embedding.weight": torch.ones(3)})
    with pytest.raises(ModelLoadError, match=r"has encoder.layer.1.attention.self.distance_embedding.weight, for"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type 'relative_key' is not supported"),
        ({"is_decoder": True}, "is_decoder True"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_attention_heads": 7}, "hidden_size is not num_attention_heads times an even number"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}, "quantization_config"),
        ({"model_type": "nomic_bert", "hidden_act": None, "moe_every_n_layers": 2}, "moe_every_n_layers 2"),
    ],
)
def test_a_config_that_asks_for_other_arithmetic_is_refused(tiny_bert, tmp_path, changes, reason):
    edit_json(copy_checkpoint(tiny_bert, tmp_path) / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=reason):
        _ = Checkpoint(tmp_path).spec


def test_nomics_own_spelling_of_its_config_means_the_same_as_transformers(tmp_path):
    spec = Checkpoint(write_encoder(tmp_path, "nomic_bert")).spec
    own = {"model_type": "nomic_bert", "vocab_size": len(VOCABULARY), "n_embd": HIDDEN, "n_layer": 3, "n_head": 3}
    own |= {"n_inner": 160, "n_positions": 8192, "max_trained_positions": 300, "rotary_emb_base": 1000}
    own |= {"activation_function": "swiglu", "rope_parameters": {"rope_type": "dynamic", "factor": 2}}
    (tmp_path / "config.json").write_text(json.dumps(own))
    assert Checkpoint(tmp_path).spec == spec
