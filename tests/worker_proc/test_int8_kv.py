"""`--kv-cache-dtype int8`, through the real processes."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import edit_tensors
from support.oracle import assert_matches_transformers, random_tokens
from vsgl import Engine, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Batch
from vsgl.protocol.messages import Row
from vsgl.qwen3.loader.attention import balance_norms
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc import pool_sizes
from vsgl.worker_proc.startup import load_model

SCORED = SamplingParams(max_tokens=12, temperature=0.8, seed=1, logprobs=3, ignore_eos=True)


@pytest.mark.parametrize(("model", "tp"), [("tiny", 1), pytest.param("tiny_hybrid", 2, marks=pytest.mark.slow)])
def test_answers_are_close_to_transformers_and_have_the_same_bits_however_they_are_run(request, model, tp):
    """An MoE would not do, since any rounding makes its random routers choose other experts."""
    folder = request.getfixturevalue(model)
    prompts = [random_tokens(count, seed=count) for count in (300, 5, 140)]
    with Engine(folder, kv_cache_dtype="int8", tp=tp, chunked_prefill_size=100) as engine:
        alone = [engine.generate(prompt, SCORED) for prompt in prompts]
        cached = engine.generate_batch(prompts, SCORED, progress=False)
        engine.flush_cache()
        together = engine.generate_batch(prompts, SCORED, progress=False)
    assert cached[0].cached_tokens > 200 and not together[0].cached_tokens
    for first, *others in zip(alone, cached, together, strict=True):
        assert all(other.outputs[0].logprobs == first.outputs[0].logprobs for other in others)
        assert_matches_transformers(folder, first, tolerance=0.1)


def test_a_key_norm_with_a_few_large_weights_costs_no_precision_if_the_query_norm_makes_up_for_them(tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith(("q_norm.weight", "k_norm.weight")):  # RoPE mixes these two channels, so no score changes.
            weight[[3, 3 + len(weight) // 2]] *= 128 if "k_norm" in name else 1 / 128
    lopsided = edit_tensors(shutil.copytree(tiny, tmp_path / "lopsided"), tensors)
    batch = Batch.of([Row(0, "prefill", 0, random_tokens(40, seed=0), [0, 1, 2], True)])
    models = [load_model(EngineConfig(kv_cache_dtype="int8"), Checkpoint(folder))[0] for folder in (tiny, lopsided)]
    assert torch.equal(*(model.forward(batch, model.new_cache(3)) for model in models))


def test_balancing_changes_no_product_and_treats_the_channels_that_rope_mixes_alike():
    query = torch.tensor([1.0, 0, 1, 0, 1, 2**-4, 0])
    key = torch.tensor([64.0, 0, 1, 0, 16, -16, 3])
    new_query, new_key = balance_norms(query, key, rotary_dim=4)
    assert new_query.tolist() == [8, 0, 8, 0, 4, 1, 0]
    assert new_key.tolist() == [8, 0, 1 / 8, 0, 4, -1, 3 / 2**12]


def test_the_same_memory_holds_nearly_twice_the_tokens(tiny, monkeypatch):
    monkeypatch.setattr(pool_sizes, "free_memory", lambda: 2**24)
    wide, narrow = (load_model(EngineConfig(kv_cache_dtype=name), Checkpoint(tiny)) for name in ("auto", "int8"))
    pools = [model.new_cache(info.pages).pool.tensor.nbytes for model, info in (wide, narrow)]
    assert pools == pytest.approx([2**23, 2**23], rel=0.01)
    assert narrow[1].pages > 1.7 * wide[1].pages  # A head of 128 has 1.97 times, since its unit weighs less.
