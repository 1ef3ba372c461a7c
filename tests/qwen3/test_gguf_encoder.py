"""Encoders from GGUF files on a worker, against transformers on the folders that they were converted from."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from support.checkpoints import edit_tensors
from support.encoder_worker import MEAN, expected_mean, load, pool, some_input
from support.encoders import HIDDEN, POSITIONS, write_encoder
from support.gguf_encoders import stored_names, write_encoder_gguf
from vsgl import ModelLoadError
from vsgl.checkpoint.card import read_card
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.model_task import pooling_modes

MATRIX = np.ones((HIDDEN, HIDDEN), np.float32)


@pytest.mark.parametrize(
    ("model_type", "changes", "context_length"),
    [
        ("bert", {}, POSITIONS),
        ("xlm-roberta", {"layer_norm_eps": 1e-2}, POSITIONS - 1),
        ("nomic_bert", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, POSITIONS),
    ],
)
def test_each_family_gives_transformers_hidden_states(tmp_path, model_type, changes, context_length):
    folder = write_encoder(tmp_path / "folder", model_type, **changes)
    runner, info = load(write_encoder_gguf(folder, tmp_path / "a.gguf"))
    inputs = [some_input(length) for length in (2, 37, context_length)]
    for ids, vector in zip(inputs, pool(runner, inputs), strict=True):
        np.testing.assert_allclose(vector, expected_mean(folder, ids), atol=1e-4)
    assert (info.task, info.head, info.context_length, info.embedding_size) == ("embed", "none", context_length, HIDDEN)


@pytest.mark.parametrize("model_type", ["bert", "nomic_bert"])
def test_a_mix_of_quantised_types_gives_what_transformers_gives_for_the_same_weights(tmp_path, model_type):
    """As in MiniLM's Q4_K_M, only the MLP's second matrix has rows of whole blocks of 256."""
    folder = write_encoder(tmp_path / "folder", model_type, intermediate_size=256)
    types = {"ffn_down": "Q4_K", "attn_v": "Q8_0", "token_embd": "Q8_0", "attn_output": "F16", "": "Q5_0"}
    path = write_encoder_gguf(folder, tmp_path / "a.gguf", types)
    names = stored_names(folder)
    widened = {names[one.name]: gguf.dequantize(one.data, one.tensor_type) for one in gguf.GGUFReader(path).tensors}
    edit_tensors(folder, {name: torch.tensor(weight) for name, weight in widened.items()})
    ids = some_input(70)
    expected = expected_mean(folder, ids)
    np.testing.assert_allclose(pool(load(path)[0], [ids])[0], expected, atol=1e-3)
    (rounded,) = pool(load(path, dtype="auto")[0], [ids])
    assert rounded @ expected / np.linalg.norm(rounded) / np.linalg.norm(expected) > 0.998


def test_a_reranker_scores_as_transformers_though_its_matrices_of_one_row_are_vectors(tmp_path):
    folder = write_encoder(tmp_path / "folder", "xlm-roberta", labels=1)
    model = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    vectors = {
        "cls.output.weight": model.classifier.out_proj.weight[0].numpy(),
        "token_types.weight": model.roberta.embeddings.token_type_embeddings.weight[0].numpy(),
    }
    ids = some_input(40)
    for number, tensors in enumerate([{}, vectors]):
        runner, info = load(write_encoder_gguf(folder, tmp_path / f"{number}.gguf", tensors=tensors))
        (score,) = pool(runner, [ids], replace(MEAN, modes=("cls",)))
        assert score.tolist() == pytest.approx([model(torch.tensor([ids])).logits.sigmoid().item()], abs=1e-5)
        assert (info.task, info.head) == ("rerank", "classifier")


def test_a_bert_reranker_whose_pooler_the_converter_has_dropped_is_refused(tiny_cross_encoder, tmp_path):
    with pytest.raises(ModelLoadError, match="only one of the two layers of its head"):
        read_card(write_encoder_gguf(tiny_cross_encoder, tmp_path / "a.gguf"))


def test_the_file_says_how_it_pools_or_else_the_user_must(tiny_bert, tmp_path):
    ollamas = {"bert.pooling_type": 2, "bert.normalize_embeddings": False}
    assert pooling_modes(Checkpoint(write_encoder_gguf(tiny_bert, tmp_path / "a.gguf", metadata=ollamas))) == ("cls",)
    path = write_encoder_gguf(tiny_bert, tmp_path / "b.gguf", metadata={"bert.pooling_type": None})
    with pytest.raises(ModelLoadError, match=r"do not say how it pools.*--task embed"):
        read_card(path)
    assert (read_card(path, "embed").task, pooling_modes(Checkpoint(path))) == ("embed", ("mean",))


@pytest.mark.parametrize(
    ("metadata", "tensors", "reason"),
    [
        ({"bert.attention.causal": True}, {}, "bert.attention.causal True is not supported"),
        ({"bert.attention.max_alibi_bias": 8.0}, {}, "bert.attention.max_alibi_bias 8.0 is not supported"),
        ({"bert.moe_every_n_layers": 2}, {}, "bert.moe_every_n_layers 2 is not supported"),
        ({"bert.attention.layer_norm_epsilon": None}, {}, "has no 'bert.attention.layer_norm_epsilon'"),
        ({"tokenizer.ggml.token_type_count": None}, {}, "has no 'tokenizer.ggml.token_type_count'"),
        ({"bert.block_count": 2}, {}, "has encoder.layers.2.attention.key.bias"),
        ({}, {"dense_2.weight": MATRIX}, "the tensor 'dense_2.weight', for which this encoder has no place"),
        ({}, {"blk.1.attn_q_norm.weight": MATRIX[0]}, "has encoder.layers.1.attn_q_norm.weight, for which"),
        ({}, {"token_types.weight": None}, "has no tensor encoder.token_types.weight"),
        ({}, {"cls.weight": MATRIX, "cls.output.weight": MATRIX[:3]}, "a reranker has one label"),
    ],
)
def test_a_file_that_asks_for_other_arithmetic_is_refused(tiny_bert, tmp_path, metadata, tensors, reason):
    with pytest.raises(ModelLoadError, match=reason):
        load(write_encoder_gguf(tiny_bert, tmp_path / "a.gguf", metadata=metadata, tensors=tensors))


@pytest.mark.parametrize("name", ["nomic-bert-moe", "jina-bert-v2", "modern-bert"])
def test_another_encoder_is_refused_by_its_name(tiny_bert, tmp_path, name):
    path = write_encoder_gguf(tiny_bert, tmp_path / "a.gguf", metadata={"general.architecture": name})
    with pytest.raises(ModelLoadError, match=f"the architecture '{name}' is not supported"):
        read_card(path)
