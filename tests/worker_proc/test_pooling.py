"""Embeddings and scores from the model runner, for each kind of model, backend and checkpoint."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from support.checkpoints import NO, YES, copy_checkpoint, edit_tensors, rounded_checkpoint, write_embedder
from support.gguf_files import write_gguf
from support.oracle import random_tokens, reference_embedding, reference_score
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import Generation, Pooling, Row, Sampling, Step, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.tokenizer import Tokenizer
from vsgl.worker_proc.cuda.sampler import sample_on_device
from vsgl.worker_proc.startup import load_draft_model, load_model, make_runner

PROMPT = random_tokens(23, seed=0)
FLOATS = {"": "F32"}


def load(path, backend="torch", **settings):
    config = EngineConfig(backend=backend, dtype="float32", kv_cache_tokens=480, threads=1, **settings)
    model, info = load_model(config, Checkpoint(path))
    return make_runner(model, info, config), info


def run(runner, *requests):
    """One step of (task, prompt, kind of row) each."""
    step = Step()
    for index, (task, prompt, kind) in enumerate(requests):
        states = {len(prompt): index} if runner.states else {}
        pages = [2 * index, 2 * index + 1]
        step.rows.append(Row(index, kind, 0, prompt, pages, isinstance(task, Generation), states=states))
        step.joined.append(Submit(index, prompt, Sampling(9, 300), task))
    return runner.run(step).progress


def floats(progress):
    return np.frombuffer(progress.pooled, "<f4").tolist()


def assert_pools_as_transformers(runner, folder, tolerance=1e-4):
    generated, whole, unfinished, scored, cut = run(
        runner,
        (Generation(), PROMPT[:5], "prefill"),
        (Pooling(), PROMPT, "pool"),
        (Pooling(labels=(YES, NO)), PROMPT[:9], "prefill"),
        (Pooling(labels=(YES, NO)), PROMPT, "pool"),
        (Pooling(dimensions=7), PROMPT[:1], "pool"),
    )
    assert len(generated.tokens) == 1 and not (generated.pooled or unfinished.pooled)
    assert not any(one.tokens for one in (whole, unfinished, scored, cut))
    assert floats(whole) == pytest.approx(reference_embedding(folder, PROMPT), abs=tolerance)
    assert floats(cut) == pytest.approx(reference_embedding(folder, PROMPT[:1], 7), abs=tolerance)
    assert floats(scored) == pytest.approx([reference_score(folder, PROMPT, YES, NO)], abs=tolerance)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("name", ["tiny", "tiny_moe", "tiny_hybrid"])
def test_embeddings_and_scores_are_transformers_beside_other_rows(request, name, backend):
    folder = request.getfixturevalue(name)
    assert_pools_as_transformers(load(folder, backend)[0], folder)


def test_the_gpus_sampler_leaves_pooled_rows_to_the_host(tiny):
    assert_pools_as_transformers(replace(load(tiny)[0], sample=sample_on_device), tiny)


@pytest.mark.slow
def test_the_triton_backend_pools_as_transformers_does(tiny):
    if torch.cuda.is_available():
        pytest.skip("this runs Triton's interpreter")
    assert_pools_as_transformers(load(tiny, "triton", no_compile=True)[0], tiny)


def test_a_quantised_model_pools_as_its_rounded_weights_do(tiny, tmp_path):
    runner, _ = load(tiny, "cpu", quantization="int8")
    assert_pools_as_transformers(runner, rounded_checkpoint(tiny, tmp_path, 8))


def test_a_state_that_is_not_finite_fails_only_its_own_input_and_one_of_zeros_stays_so(tiny):
    runner, _ = load(tiny)
    runner.model.embedding.weight[320] = torch.nan
    runner.model.embedding.weight[321] = 0
    bad, zeros, good = run(runner, *((Pooling(), prompt, "pool") for prompt in ([320], [321], PROMPT)))
    assert "not finite" in bad.error.message and floats(zeros) == [0] * 96
    assert floats(good) == pytest.approx(reference_embedding(tiny, PROMPT), abs=1e-4)


def test_an_embedder_that_is_not_tied_loads_with_no_head_and_cannot_draft(tiny, tmp_path):
    runner, info = load(write_embedder(tmp_path))
    (progress,) = run(runner, (Pooling(), PROMPT, "pool"))
    assert info.head == "none" and floats(progress) == pytest.approx(reference_embedding(tiny, PROMPT), abs=1e-4)
    config = EngineConfig(backend="torch", draft_model=str(tmp_path), threads=1)
    with pytest.raises(ModelLoadError, match="has no LM head, so it cannot make drafts"):
        load_draft_model(config, Checkpoint(tmp_path), Checkpoint(tiny))


def test_a_whole_model_that_has_lost_its_head_is_still_refused(tiny, tmp_path):
    with pytest.raises(ModelLoadError, match=r"has no tensor lm_head\.weight"):
        load(edit_tensors(copy_checkpoint(tiny, tmp_path), {"lm_head.weight": None}))


@pytest.mark.parametrize(
    "metadata",
    [{"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.eos_token_id": 0}, {}],
    ids=["that asks for its EOS", "that is too old to"],
)
def test_an_embedders_gguf_file_appends_the_end_of_text_and_has_no_head(tiny, tmp_path, hf_tokenizer, metadata):
    metadata = metadata | {"qwen3.pooling_type": 3}
    path = write_gguf(tiny, tmp_path / "embedder.gguf", FLOATS, metadata, {"output.weight": None})
    Checkpoint(path).write_small_files(tmp_path)
    ids = Tokenizer(Checkpoint(tmp_path)).encode("hello")
    runner, info = load(path)
    assert ids == [*hf_tokenizer.encode("hello"), 0] and info.head == "none"
    assert floats(*run(runner, (Pooling(), ids, "pool"))) == pytest.approx(reference_embedding(tiny, ids), abs=1e-4)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_rerankers_gguf_file_scores_with_the_two_rows_that_it_keeps_of_the_head(tiny, tmp_path, backend):
    rows = load_file(tiny / "model.safetensors")["lm_head.weight"][[YES, NO]].float().numpy()
    tensors = {"output.weight": None, "cls.output.weight": rows}
    metadata = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    runner, info = load(write_gguf(tiny, tmp_path / "reranker.gguf", FLOATS, metadata, tensors), backend)
    (progress,) = run(runner, (Pooling(labels=(0, 1)), PROMPT, "pool"))
    assert info.head == "yes_no"
    assert floats(progress) == pytest.approx([reference_score(tiny, PROMPT, YES, NO)], abs=1e-4)
    other = write_gguf(tiny, tmp_path / "other.gguf", FLOATS, {"qwen3.classifier.output_labels": ["a", "b"]}, tensors)
    with pytest.raises(ModelLoadError, match=r"a classifier with the labels \['a', 'b'\]"):
        load(other)


@pytest.mark.parametrize(("backend", "is_tied"), [("torch", True), ("cpu", False)])
def test_a_sequence_classifier_gives_transformers_scores(tiny, tmp_path, backend, is_tied):
    torch.manual_seed(1)
    settings = {"num_labels": 1, "dtype": torch.float32, "tie_word_embeddings": is_tied}
    classifier = AutoModelForSequenceClassification.from_pretrained(tiny, **settings)
    classifier.save_pretrained(tmp_path)
    runner, info = load(tmp_path, backend)
    (progress,) = run(runner, (Pooling(labels=(0, 1)), PROMPT, "pool"))
    expected = classifier(torch.tensor([PROMPT])).logits.sigmoid().item()
    assert (info.task, info.head) == ("rerank", "yes_no") and floats(progress) == pytest.approx([expected], abs=1e-4)
