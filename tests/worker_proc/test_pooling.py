"""Embeddings and scores from the model runner, for each kind of model, backend and checkpoint."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from support.checkpoints import (
    NO,
    YES,
    copy_checkpoint,
    edit_tensors,
    rounded_checkpoint,
    write_embedder,
    write_modules,
)
from support.encoders import cross_encoder, sentence_transformer
from support.gguf_files import write_gguf
from support.oracle import random_tokens, reference_embedding, reference_score
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Embed, Rerank
from vsgl.protocol.messages import Generation, Pooling, Row, Sampling, Step, Submit
from vsgl.qwen3.loader.pooler import load_dense_modules
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.tokenizer_proc.inputs.pooling import PoolingEncoder
from vsgl.tokenizer_proc.tokenizer import Tokenizer
from vsgl.worker_proc.cuda.sampler import sample_on_device
from vsgl.worker_proc.encoder import load_encoder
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


def answer(folder, runner, info, call, chunk):
    """A call's results, from the tokenizer, the scheduler and the runner. Each input runs twice, to meet the cache."""
    checkpoint = Checkpoint(folder)
    inputs = PoolingEncoder(checkpoint, Tokenizer(checkpoint)).encode(call, info)
    scheduler = Scheduler(EngineConfig(chunked_prefill_size=chunk), info.caches)
    results = {}
    for first in (0, len(inputs)):
        for number, one in enumerate(inputs, first):
            scheduler.receive(Submit(number, one.ids, Sampling(0, 0), one.task))
        while step := scheduler.plan():
            scheduler.commit(step, runner.run(step))
        results |= {one.id: floats(one) for one in scheduler.take_output().progress if one.pooled}
    ordered = [results[number] for number in sorted(results)]
    assert ordered[: len(inputs)] == ordered[len(inputs) :]
    return ordered[: len(inputs)]


def test_a_decoder_with_mean_pooling_and_a_dense_layer_gives_sentence_transformers_vectors_in_any_chunks(tmp_path):
    pooling = {"word_embedding_dimension": 96, "pooling_mode": "mean"}
    write_modules(write_embedder(tmp_path), Pooling=pooling, Dense={"in_features": 96, "out_features": 24})
    weights = {"linear.weight": torch.randn(24, 96) / 10, "linear.bias": torch.randn(24) / 4}
    save_file(weights, tmp_path / "2_Dense/model.safetensors")
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 50}')
    runner, info = load(tmp_path, "cpu")
    runner = replace(runner, dense=load_dense_modules(Checkpoint(tmp_path), runner.model.kernels))
    call = Embed(["hello world", "a", "the quick brown fox jumps over the lazy dog, " * 9], truncate=True)
    vectors = answer(tmp_path, runner, info, call, chunk=7)
    np.testing.assert_allclose(vectors, sentence_transformer(tmp_path).encode(call.input, batch_size=1), atol=1e-4)
    assert vectors == answer(tmp_path, runner, info, call, chunk=512)


def test_an_encoder_gives_cross_encoders_scores(tiny_cross_encoder):
    config = EngineConfig(device="cpu", dtype="float32", threads=1)
    runner, info, _ = load_encoder(config, Checkpoint(tiny_cross_encoder))
    call = Rerank("Is the sky blue?", ["The sky is blue.", "", "Grass is green. " * 100], truncate=True)
    expected = cross_encoder(tiny_cross_encoder).predict([(call.query, text) for text in call.documents])
    scores = answer(tiny_cross_encoder, runner, info, call, chunk=64)
    np.testing.assert_allclose(np.ravel(scores), expected, atol=1e-5)
