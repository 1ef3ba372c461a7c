"""What each layout of checkpoint is served for, and which are refused."""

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
from support.gguf_files import write_gguf
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.model_task import Purpose, choose_task
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

LAST = {"pooling_mode": "lasttoken"}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    new = tmp_path_factory.mktemp
    chat = write_pooler(new("chat"))
    bare = write_embedder(new("bare"), tie_word_embeddings=True)
    (bare / "modules.json").unlink()
    (bare / "1_Pooling").rename(bare / "unused")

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
        ("gguf 1", None, "trained with mean pooling"),
        ("gguf 2", "embed", "trained with cls pooling"),
        ("gguf 4", None, "no LM head, so it cannot rerank"),
        ("gguf 5", None, "trained with type 5 pooling"),
    ],
)
def test_a_task_that_the_weights_cannot_do_is_refused(models, name, asked, reason):
    with pytest.raises(ModelLoadError, match=reason):
        choose_task(Checkpoint(models[name]), asked)


@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        ({"Pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}}, "with mean pooling"),
        ({"Pooling": {"pooling_mode_max_tokens": True, "pooling_mode_lasttoken": True}}, "with max and lasttoken pool"),
        ({"Pooling": {"pooling_mode": "weightedmean"}}, "with weightedmean pooling"),
        ({"Pooling": {}}, "with mean pooling"),
        ({"Pooling": None}, "cannot read .*1_Pooling/config.json"),
        ({"Pooling": LAST, "Dense": {}, "Normalize": None}, "has Dense, which vsgl lacks"),
        ({"SpladePooling": {}}, "has SpladePooling, which vsgl lacks"),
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
    assert Checkpoint(tmp_path).pooling.mode == "mean"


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
