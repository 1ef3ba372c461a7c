"""The GPU path through the real processes."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.diffusion import denoise, write_diffusion
from support.gpu import DEVICE, needs_gpu, needs_triton
from support.oracle import assert_matches_transformers, random_tokens, reference_logits
from vsgl import Engine, SamplingParams

PROMPTS = [[7], random_tokens(18, seed=0), random_tokens(5, seed=1)]
SCORED = SamplingParams(max_tokens=4, ignore_eos=True, seed=0, top_p=0.9, logprobs=5)
GPUS = torch.cuda.device_count()
two_ranks = pytest.mark.skipif(GPUS == 1, reason="needs a second GPU")


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"tp": 2, "ep": 2}, marks=two_ranks),
        {},
        {"no_compile": True},
        {"ep_dispatch": "all-to-all"},
        pytest.param({"backend": "torch"}, marks=needs_gpu),
    ],
    ids=str,
)
def test_logprobs_are_transformers_and_the_device_samples_as_the_host_does(tiny_moe, settings):
    common = {"backend": "triton", "dtype": "float32", "chunked_prefill_size": 13, "kv_cache_tokens": 256}
    with Engine(tiny_moe, device=DEVICE, max_concurrent=8, **common | settings) as engine:
        plain = SCORED.model_copy(update={"logprobs": None})
        outputs = engine.generate_batch(PROMPTS * 2, [SCORED] * 3 + [plain] * 3, progress=False)
    for scored, unscored in zip(outputs[:3], outputs[3:], strict=True):
        assert_matches_transformers(tiny_moe, scored)
        assert unscored.outputs[0].token_ids == scored.outputs[0].token_ids


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_diffusion_gives_the_naive_samplers_tokens(tmp_path, family):
    model, settings = write_diffusion(family, tmp_path), {"max_tokens": 6, "block_length": 4, "steps_per_block": 2}
    with Engine(model, device=DEVICE, backend="triton", dtype="float32", kv_cache_tokens=256) as engine:
        output = engine.generate(PROMPTS[2], SamplingParams(temperature=0, ignore_eos=True, **settings))
    assert (output.outputs[0].token_ids, output.metrics.denoise_passes) == denoise(model, PROMPTS[2], **settings)


@needs_gpu
def test_bf16_is_about_as_close_to_fp32_as_transformers_own_bf16(tiny):
    prompt = random_tokens(200, seed=0)
    with Engine(tiny, device="cuda", backend="triton") as engine:
        ours = engine.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0)).prompt_logprobs[1:]
    stock = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).cuda()(torch.tensor([prompt]).cuda())
    truth, theirs = (
        logits.float().cpu().log_softmax(-1)[range(199), prompt[1:]]
        for logits in (reference_logits(tiny, prompt), stock.logits[0].detach())
    )
    assert (torch.tensor([entry.logprob for entry in ours]) - truth).norm() < 1.5 * (theirs - truth).norm()
