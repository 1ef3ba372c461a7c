import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from support.checkpoints import MOE, SMOLLM, real_model, rounded_checkpoint, write_checkpoint
from support.oracle import assert_matches_transformers, random_tokens, reference_model
from support.servers import Launched, assert_settles, is_gone, wait_until
from vsgl import Engine, InvalidRequestError, SamplingParams

SCORED = SamplingParams(max_tokens=12, ignore_eos=True, seed=0, logprobs=20, prompt_logprobs=5)
# A lone token leaves some ranks with no token to own, and some with no expert to run.
PROMPTS = [[7], *(random_tokens(20, seed=0) + random_tokens(17 * seed, seed) for seed in range(1, 5))]


def check_split(folder, same_bits=True, **split):
    with Engine(folder, dtype="float32", chunked_prefill_size=77, **split) as engine:
        workers = [process.rank for process in engine.get_health().processes if process.role == "worker"]
        assert workers == list(range(split.get("tp") or split["ep"]))
        alone = [engine.generate(prompt, SCORED) for prompt in PROMPTS]
        together = engine.generate_batch(PROMPTS, SCORED, progress=False)
        cached = engine.generate(PROMPTS[-1], SCORED.model_copy(update={"prompt_logprobs": None}))
        assert_settles(engine)
    for output in [*together, alone[0], cached]:
        assert_matches_transformers(folder, output)
    if same_bits:
        assert [(o.outputs, o.prompt_logprobs) for o in alone] == [(o.outputs, o.prompt_logprobs) for o in together]
        assert cached.cached_tokens and cached.outputs == alone[-1].outputs


BY_DEFAULT = [(2, 1, "all-reduce")]


@pytest.mark.parametrize(
    ("tp", "ep", "dispatch"),
    [
        pytest.param(*split, dispatch, marks=[] if (*split, dispatch) in BY_DEFAULT else [pytest.mark.slow])
        for split in [(1, 1), (2, 1), (2, 2), (3, 3), (4, 2), (4, 4)]
        for dispatch in ("all-reduce", "all-to-all")
    ],
)
def test_moe_matches_transformers_and_keeps_its_bits(tiny_moe, tp, ep, dispatch):
    check_split(tiny_moe, tp=tp, ep=ep, ep_dispatch=dispatch)


@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.slow
def test_a_dense_model_matches_transformers_and_keeps_its_bits(tiny, tp):
    check_split(tiny, tp=tp)


@pytest.mark.slow
def test_nine_heads_of_real_weights_split_in_two():
    check_split(real_model(SMOLLM), tp=2)


@pytest.mark.slow
def test_int4_experts_split_two_ways_give_the_rounded_weights_logits_and_keep_their_bits(tiny_moe, tmp_path):
    with Engine(tiny_moe, dtype="float32", quantization="int4", tp=2, ep=2, chunked_prefill_size=77) as engine:
        alone = [engine.generate(prompt, SCORED) for prompt in PROMPTS]
        assert [o.outputs for o in engine.generate_batch(PROMPTS, SCORED, progress=False)] == [o.outputs for o in alone]
    reference = rounded_checkpoint(tiny_moe, tmp_path, 4)
    for output in alone:
        assert_matches_transformers(reference, output)


def test_gloo_with_ep_alone(tiny_moe):
    check_split(tiny_moe, ep=2, collectives="gloo", ep_dispatch="all-to-all")


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "ep"), [("cpu", 1), ("torch", 3)])
def test_fused_experts_and_empty_shards(tmp_path, backend, ep):
    narrow = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 20, "intermediate_size": 20}
    folder = write_checkpoint(tmp_path, **MOE | narrow, tie_word_embeddings=True, save={"save_original_format": False})
    check_split(folder, same_bits=backend == "cpu", tp=3, ep=ep, backend=backend)


def test_expert_load_is_what_transformers_routes_and_a_kill_leaves_nothing(tiny_moe):
    prompt = random_tokens(50, seed=0)
    with torch.inference_mode():
        logits = reference_model(tiny_moe)(torch.tensor([prompt]), output_router_logits=True).router_logits
    with Launched(tiny_moe, "--tp", 2, "--ep", 2, "--dtype", "float32") as server:
        assert server.ready().complete(prompt=prompt, max_tokens=1)[0] == 200
        stats, children = server.get("/stats")[1], server.children()
        routed = torch.cat([logits[0], logits[1][-1:]])  # The last layer runs only the token that is sampled.
        assert stats["expert_load"] == routed.topk(3).indices.flatten().bincount(minlength=8).tolist()
        assert stats["expert_tokens_dropped"] == 0
        mapped = [part.path for pid in children if psutil.LINUX for part in psutil.Process(pid).memory_maps()]
        for pid in [server.process.pid, server.child("worker-0"), server.child("worker-1")]:
            with suppress(ProcessLookupError):  # It has seen its launcher go.
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, children)), 5)
    assert not [path for path in mapped if path.startswith("/dev/shm") and Path(path).exists()]


def test_a_capacity_factor_drops_tokens_counts_them_and_turns_the_cache_off(tiny_moe):
    with Engine(tiny_moe, expert_capacity_factor=0.5, ep_dispatch="all-to-all") as engine:
        outputs = [engine.generate(random_tokens(64, seed=0), SamplingParams(max_tokens=1)) for _ in range(2)]
        stats = engine.get_stats()
    assert [output.cached_tokens for output in outputs] == [0, 0]
    routes = 2 * 2 * 64 * 3  # Requests, sparse layers, tokens, experts a token.
    assert stats.expert_tokens_dropped == routes - sum(stats.expert_load) >= routes / 2


@pytest.mark.slow
def test_a_dense_model_accepts_flags_for_other_models_and_says_so(tiny):
    with Launched(tiny, "--ep", 2, "--threads", 2, "--enable-apd", "--diffusion-cache", "prefix") as server:
        assert server.ready().complete(prompt="hello")[0] == 200
        assert server.log.count("changes nothing") == 3 and "no experts, so --ep" in server.log
        assert "tp 2, ep 2, threads a rank: 1" in server.log


@pytest.mark.parametrize(
    ("split", "advice"),
    [
        ({"tp": 9}, "8 query heads; use 1 to 8"),
        ({"tp": 6, "ep": 4}, "--ep can be 1, 2, 3, 6"),
        ({"tp": 2, "device": "mps"}, "--tp 1"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_those_that_would(tiny_moe, split, advice):
    before = psutil.Process().children()
    with pytest.raises(InvalidRequestError, match=advice):
        Engine(tiny_moe, **split)
    assert psutil.Process().children() == before
