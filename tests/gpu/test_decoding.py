"""Decode graphs and the device's sampler. On a CPU the graphs' padding and buffers are real, and the capture is not."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import MOE, write_checkpoint
from support.gpu import DEVICE, needs_triton
from support.oracle import TOLERANCE, random_tokens, reference_logits, reference_model
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Batch
from vsgl.protocol.messages import Row, Sampling, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.cuda.graphs import bucket_sizes
from vsgl.worker_proc.cuda.sampler import next_tokens
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.startup import load_model, make_runner

SAMPLINGS = st.builds(
    Sampling,
    max_tokens=st.just(9),
    tokenizer_size=st.just(290),
    stop_ids=st.just([1, 2]),
    min_tokens=st.sampled_from([0, 5]),
    seed=st.integers(-9, 9),
    temperature=st.sampled_from([0.0, 0.5, 2.0]),
    top_k=st.sampled_from([0, 1, 20, 2**40]),
    top_p=st.sampled_from([0.0, 0.7, 1.0]),
    min_p=st.sampled_from([0.0, 0.1]),
    frequency_penalty=st.sampled_from([0.0, 1.5]),
    repetition_penalty=st.sampled_from([1.0, 3.0]),
    logit_bias=st.sampled_from([{}, {1: 50.0, 7: 4.0, 299: 100.0}]),
)


@settings(max_examples=60)
@given(st.lists(SAMPLINGS, min_size=1, max_size=5), st.integers(0, 99))
def test_the_device_chooses_the_tokens_that_the_host_does(samplings, seed):
    logits = 3 * torch.randn(len(samplings) + 1, 300, generator=torch.Generator().manual_seed(seed))
    logits = (4 * logits).round() / 4  # With ties, as bf16 has.
    logits[-1, 5] = torch.nan
    likely = logits[0].topk(3).indices.tolist()
    host, device = (
        [GenerateTask(Submit(0, [7], own, output=likely)) for own in [*samplings, samplings[0]]] for _ in range(2)
    )
    expected = [
        request.next_token(np.array(row.tolist(), np.float32)) for request, row in zip(host, logits[:-1], strict=False)
    ]
    assert next_tokens(logits.to(DEVICE), device) == [*expected, None]


def test_buckets_end_at_the_most_requests():
    assert (bucket_sizes(1), bucket_sizes(40), bucket_sizes(9999)[-1]) == ([1], [1, 2, 4, 8, 16, 32, 40], 512)


@needs_triton
@pytest.mark.parametrize("kind", [{"num_hidden_layers": 1}, MOE], ids=["dense", "moe"])
def test_padded_steps_give_transformers_logits_and_count_only_real_routes(tmp_path, kind):
    check_padded_steps(write_checkpoint(tmp_path, **kind))


@torch.inference_mode()
def check_padded_steps(folder):
    config = EngineConfig(backend="triton", dtype="float32", max_concurrent=4, kv_cache_tokens=96)
    model, info = load_model(config, Checkpoint(folder), torch.device(DEVICE))
    runner = make_runner(model, info, config)
    prompts, pages = [random_tokens(length, length) for length in (15, 2, 3)], [[5, 0], [1], [3]]
    model.forward(
        Batch.of([Row(0, "prefill", 0, *own, False) for own in zip(prompts, pages, strict=True)]), runner.cache
    )
    graphs = runner.forward.__self__
    for members in ([0, 1, 2], [2], [1, 0, 2]):  # The first crosses into a new page, and a buffer is used again.
        model.expert_counters.take()
        rows = [Row(index, "decode", len(prompts[index]), [9 + index], pages[index], True) for index in members]
        routes = torch.zeros(info.experts, dtype=torch.int64)
        for row, logits in zip(rows, model.logits(runner.forward(rows, range(len(rows)))).cpu(), strict=True):
            prompts[row.id] += row.tokens
            torch.testing.assert_close(logits, reference_logits(folder, prompts[row.id])[-1], atol=TOLERANCE, rtol=0)
            if info.experts:
                stock = reference_model(folder)(torch.tensor([prompts[row.id]]), output_router_logits=True)
                for layer in stock.router_logits:
                    routes[layer[-1].topk(3).indices] += 1
        assert model.expert_counters.take().load == routes.tolist()
        assert torch.equal(
            graphs.inputs[0][: len(rows)], model.embed(Batch.of(rows))[0]
        )  # It went through the buffers.


@needs_triton
def test_a_prefill_pauses_and_keeps_only_its_output_beside_the_graphs(tmp_path):
    folder, prompt = write_checkpoint(tmp_path), random_tokens(3, seed=0)
    config = EngineConfig(backend="triton", dtype="float32", max_concurrent=1, kv_cache_tokens=32)
    model, info = load_model(config, Checkpoint(folder), torch.device(DEVICE))
    forward = make_runner(model, info, config).forward
    residual = forward([Row(0, "prefill", 0, prompt, [1], True, end_layer=1)], range(3))
    hidden = forward([Row(0, "prefill", 0, prompt, [1], True, first_layer=1)], [2], residual)
    expected = reference_logits(folder, prompt)[-1:]
    torch.testing.assert_close(model.logits(hidden).cpu(), expected, atol=TOLERANCE, rtol=0)
