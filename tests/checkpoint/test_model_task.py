"""What each layout of checkpoint is served for, and which are refused."""

import json

import pytest
import torch

from support.checkpoints import (
    NO,
    YES,
    copy_checkpoint,
    edit_json,
    edit_tensors,
    write_embedder,
    write_modules,
    write_pooler,
    write_reranker,
)
from support.encoders import HIDDEN, POSITIONS
from support.gguf_files import write_gguf
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.config.pooling import DenseConfig
from vsgl.checkpoint.model_task import Purpose, choose_task, embedding_size, pooling_modes, usual_context_length
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

LAST = {"pooling_mode": "lasttoken"}
DENSE = {"out_features": 8}


@pytest.fixture(scope="module")
def models(tiny, tiny_bert, tiny_cross_encoder, tmp_path_factory):
    new = tmp_path_factory.mktemp
    chat = write_pooler(new("chat"))
    bare = write_embedder(new("bare"), tie_word_embeddings=True)
    (bare / "modules.json").unlink()
    (bare / "1_Pooling").rename(bare / "unused")

    bare_bert = copy_checkpoint(tiny_bert, new("bare-bert"))
    (bare_bert / "modules.json").unlink()
    (bare_bert / "1_Pooling").rename(bare_bert / "unused")

    def gguf(pooling_type):
        return write_gguf(tiny, new("gguf") / "a.gguf", {"": "F16"}, pooling_type, {"output.weight": None})

    return {
        "chat": chat,
        "chat with no labels": tiny,
        "embedder": write_embedder(new("embedder")),
        "bare and tied": bare,
        "whole embedder": write_modules(copy_checkpoint(chat, new("whole")), Pooling=LAST),
        "reranker": write_reranker(new("reranker")),
        "classifier": edit_tensors(copy_checkpoint(chat, new("classifier")), {"score.weight": torch.ones(1, 96)}),
        "bert": tiny_bert,
        "bare bert": bare_bert,
        "cross-encoder": tiny_cross_encoder,
        "gguf": gguf({}),
        **{f"gguf {number}": gguf({"qwen3.pooling_type": number}) for number in range(6)},
    }


@pytest.mark.parametrize(
    ("name", "asked", "task", "head"),
    [
        ("chat", None, "generate", "vocabulary"),
        ("chat", "embed", "embed", "vocabulary"),
        ("chat", "rerank", "rerank", "vocabulary"),
        ("embedder", None, "embed", "none"),
        ("bare and tied", None, "embed", "none"),
        ("bare and tied", "generate", "generate", "vocabulary"),
        ("whole embedder", None, "embed", "none"),
        ("reranker", None, "rerank", "vocabulary"),
        ("classifier", None, "rerank", "yes_no"),
        ("gguf", None, "generate", "vocabulary"),
        ("gguf 0", None, "generate", "vocabulary"),
        ("bert", None, "embed", "none"),
        ("bare bert", "embed", "embed", "none"),
        ("cross-encoder", None, "rerank", "classifier"),
        ("gguf 3", None, "embed", "none"),
    ],
)
def test_a_model_is_served_for_what_it_declares_unless_the_flag_says_otherwise(models, name, asked, task, head):
    assert choose_task(Checkpoint(models[name]), asked) == Purpose(task, head)


@pytest.mark.parametrize(
    ("name", "asked", "reason"),
    [
        ("embedder", "generate", "no LM head, so it cannot generate"),
        ("embedder", "rerank", "no LM head, so it cannot rerank"),
        ("classifier", "generate", "no LM head, so it cannot generate"),
        ("chat with no labels", "rerank", 'needs a token for "yes" and one for "no"'),
        ("bert", "generate", "no LM head, so it cannot generate"),
        ("bert", "rerank", "no LM head, so it cannot rerank"),
        ("cross-encoder", "generate", "no LM head, so it cannot generate"),
        ("bare bert", None, "an encoder whose files do not say how it pools"),
        ("gguf 4", None, "no LM head, so it cannot rerank"),
        ("gguf 5", None, "ask for the pooling type 5"),
    ],
)
def test_a_task_that_the_weights_cannot_do_is_refused(models, name, asked, reason):
    with pytest.raises(ModelLoadError, match=reason):
        choose_task(Checkpoint(models[name]), asked)


@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        ({"Pooling": {"pooling_mode": "median"}}, "ask for median pooling, which vsgl lacks"),
        ({"Pooling": None}, "cannot read .*1_Pooling/config.json"),
        ({"Pooling": LAST, "Normalize": None, "Dense": DENSE}, "a Dense module that does not come between"),
        ({"Pooling": LAST, "Dense": DENSE | {"use_residual": True}}, "a Dense module with a residual"),
        ({"Pooling": LAST, "Dense": DENSE | {"activation_function": "torch.nn.Mish"}}, "a Dense module with Mish"),
        ({"SpladePooling": {}}, "ask for the module SpladePooling, which vsgl lacks"),
        ({"LogitScore": {"true_token_id": NO, "false_token_id": YES}}, r"scores with the tokens \('no', 'yes'\)"),
        ({"LogitScore": {"true_token_id": YES, "false_token_id": None}}, r"scores with the tokens \('yes', ''\)"),
    ],
)
def test_a_model_that_pools_in_another_way_is_refused_but_may_generate(models, tmp_path, modules, reason):
    checkpoint = Checkpoint(write_modules(copy_checkpoint(models["chat"], tmp_path), **modules))
    with pytest.raises(ModelLoadError, match=reason):
        choose_task(checkpoint, None)
    if modules != {"Pooling": None}:
        assert choose_task(checkpoint, "generate") == Purpose("generate", "vocabulary")


def test_a_pooling_config_counts_without_the_list_of_modules_and_is_pinned(models, tmp_path):
    folder = write_modules(copy_checkpoint(models["chat"], tmp_path / "model"), Pooling={"pooling_mode": "mean"})
    (folder / "modules.json").unlink()
    Checkpoint(folder).write_small_files(tmp_path)
    assert Checkpoint(tmp_path).pooling.modes == ("mean",)


def test_an_embedder_with_code_of_its_own_is_refused(models, tmp_path):
    edit_json(copy_checkpoint(models["embedder"], tmp_path) / "config.json", auto_map={"AutoModel": "own.Model"})
    with pytest.raises(ModelLoadError, match=r"auto_map .* names code of its own"):
        choose_task(Checkpoint(tmp_path), None)


@pytest.mark.parametrize("shapes", [{"weight": (3, 96)}, {"weight": (1, 96), "bias": (1,)}], ids=str)
def test_another_kind_of_classifier_is_refused(tiny, tmp_path, shapes):
    tensors = {f"score.{name}": torch.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(ModelLoadError, match="only those with one label and no bias"):
        choose_task(Checkpoint(edit_tensors(copy_checkpoint(tiny, tmp_path), tensors)), None)


def test_a_diffusion_model_only_generates(tiny, tmp_path):
    edit_json(copy_checkpoint(tiny, tmp_path) / "config.json", model_type="sdar", mask_token_id=5)
    with pytest.raises(ModelLoadError, match="--task embed needs a causal model"):
        load_model(EngineConfig(task="embed"), Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("name", "modes"),
    [("chat", ("lasttoken",)), ("bare bert", ("mean",)), ("gguf 1", ("mean",)), ("gguf 2", ("cls",))],
)
def test_a_model_with_no_modules_pools_as_its_kind_does_and_is_normalised(models, name, modes):
    checkpoint = Checkpoint(models[name])
    assert pooling_modes(checkpoint) == modes and checkpoint.pooling.normalizes


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        ({}, ("mean",)),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, ("max", "lasttoken")),
        ({"pooling_mode": ["weightedmean", "cls"]}, ("weightedmean", "cls")),
    ],
)
def test_the_modules_say_how_a_model_pools_and_how_long_its_vectors_are(models, tmp_path, pooling, modes):
    checkpoint = Checkpoint(write_modules(copy_checkpoint(models["bert"], tmp_path), Pooling=pooling))
    assert (pooling_modes(checkpoint), embedding_size(checkpoint)) == (modes, len(modes) * HIDDEN)
    assert not checkpoint.pooling.normalizes
    checkpoint = Checkpoint(write_modules(tmp_path, Pooling=pooling, Dense=DENSE, Normalize=None))
    assert checkpoint.pooling.dense == (DenseConfig("2_Dense", 8, "Tanh"),)
    assert checkpoint.pooling.normalizes and embedding_size(checkpoint) == 8


def test_a_default_prompt_that_the_pooling_leaves_out_is_refused(models, tmp_path):
    write_modules(copy_checkpoint(models["bert"], tmp_path), Pooling={"include_prompt": False})
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    with pytest.raises(ModelLoadError, match="a default prompt that is left out of the pooling"):
        choose_task(Checkpoint(tmp_path), None)


def test_the_length_that_a_model_was_trained_to_pool_limits_only_that_task(models, tmp_path):
    def length(folder, asked=None):
        checkpoint = Checkpoint(folder)
        return usual_context_length(checkpoint, choose_task(checkpoint, asked))

    assert (length(models["bert"]), length(models["cross-encoder"])) == (256, 280)
    edit_json(copy_checkpoint(models["bert"], tmp_path / "bert") / "sentence_bert_config.json", max_seq_length=9999)
    assert length(tmp_path / "bert") == POSITIONS
    decoder = copy_checkpoint(models["whole embedder"], tmp_path / "decoder")
    (decoder / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    assert length(decoder) == 20 and length(decoder, "generate") == length(models["chat"]) > 20


def test_an_encoder_with_several_labels_or_an_unknown_activation_is_refused(models, tmp_path):
    folder = copy_checkpoint(models["cross-encoder"], tmp_path)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "torch.nn.Mish"})
    with pytest.raises(ModelLoadError, match="its scores go through Mish"):
        choose_task(Checkpoint(folder), None)
    edit_tensors(folder, {"classifier.weight": torch.ones(3, HIDDEN)})
    with pytest.raises(ModelLoadError, match=r"the shape \[3, 96\], and a reranker has one label"):
        choose_task(Checkpoint(folder), None)
