import resource
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import MOE, write_checkpoint
from support.oracle import random_tokens
from support.servers import Launched, assert_settles, wait_until
from vsgl import Engine, GenerationError, SamplingParams

SEEDED = SamplingParams(max_tokens=10, seed=0, ignore_eos=True, logprobs=0)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads and limits another process's memory")


def test_low_memory_frees_the_cache_warns_and_is_degraded(tiny):
    with Launched(tiny, "--low-memory-mb", 10**9) as server:
        client, prompt = server.ready().client, random_tokens(100, seed=0)
        first = client.generate(prompt, SEEDED)
        wait_until(lambda: client.get_stats().pages_cached == 0)
        assert client.generate(prompt, SEEDED).outputs == first.outputs
        status, health = server.get("/health")
        assert (status, health["status"]) == (200, "degraded")
        assert server.log.count("MB of memory is free") == 1


@linux_only
def test_running_out_of_descriptors_for_a_while_does_not_end_the_engine(server):
    launcher = psutil.Process(server.process.pid)
    usual = launcher.rlimit(resource.RLIMIT_NOFILE)
    launcher.rlimit(resource.RLIMIT_NOFILE, (16, usual[1]))
    time.sleep(2.5)  # Long enough for every kind of poll.
    launcher.rlimit(resource.RLIMIT_NOFILE, usual)
    status, health = server.get("/health")
    assert (status, health["last_error"]) == (200, None)


@linux_only
def test_a_flush_gives_the_memory_back(server, client):
    client.generate_batch(
        [random_tokens(500, seed) for seed in range(80)], SamplingParams(max_tokens=1), progress=False
    )
    worker, cached_bytes = psutil.Process(server.child("worker-0")), 80 * 496 * 512
    before = worker.memory_info().rss
    client.flush_cache()
    wait_until(lambda: before - worker.memory_info().rss > 0.9 * cached_bytes)


@pytest.mark.slow
@linux_only
def test_a_step_that_runs_out_of_memory_is_tried_again_smaller(tmp_path):
    folder = write_checkpoint(tmp_path, intermediate_size=40_000)  # 480 KB a token in the MLP.
    with Launched(folder, "--step-target-ms", 0) as server:
        client, prompt = server.ready().client, random_tokens(1000, seed=0)
        expected = client.generate(prompt, SEEDED)
        client.flush_cache()
        worker = psutil.Process(server.child("worker-0"))
        worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + 150 * 2**20, resource.RLIM_INFINITY))
        assert client.generate(prompt, SEEDED).outputs == expected.outputs
        assert "a step of 1000 tokens ran out of memory" in server.log and client.get_stats().restarts == 0
        assert_settles(client)


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path):
    weights = write_checkpoint(tmp_path, **MOE) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["model.embed_tokens.weight"][320] = torch.nan  # A spare row, so no output holds it.
    save_file(tensors, weights)
    prompts = [random_tokens(30, seed) for seed in range(3)]
    scored = SEEDED.model_copy(update={"prompt_logprobs": 0})
    with Engine(tmp_path, tp=2, ep=2, disable_radix_cache=True) as engine:
        expected = engine.generate_batch(prompts, SEEDED, progress=False)
        mixed = [prompts[0], [5, 320, *prompts[1]], *prompts[1:]]
        outputs = engine.generate_batch(mixed, [SEEDED, scored, SEEDED, SEEDED], progress=False, return_exceptions=True)
        failure = outputs.pop(1)
        assert isinstance(failure, GenerationError) and "not finite" in str(failure)
        assert [output.outputs for output in outputs] == [output.outputs for output in expected]
        assert_settles(engine)
