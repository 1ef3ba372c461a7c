"""The disk cache through the real processes. An answer from disk must have the bits of one that is computed."""

import os
import random
import shutil
import signal
import stat

import pytest

from support.servers import Launched, assert_settles, wait_until
from vsgl import Engine, InvalidRequestError, SamplingParams

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True, temperature=0.8, seed=1, logprobs=3)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, 290), k=length)


def files_in(folder):
    return sorted((path for path in folder.glob("*/*/*")), key=lambda path: -path.stat().st_mtime)


def wait_for_writes(client):
    return wait_until(lambda: not (stats := client.get_stats()).disk_writes_pending and stats)


def answer(client, prompt, params=PARAMS):
    output = client.generate(prompt, params)
    return output.cached_tokens, output.outputs


def restart_workers(server):
    restarts = server.client.get_stats().restarts
    os.kill(server.child("worker"), signal.SIGKILL)
    wait_until(lambda: server.client.get_stats().restarts > restarts and server.client.get_health().model_loaded)


@pytest.fixture(scope="module")
def shared(tiny_long, tmp_path_factory):
    """It keeps nothing in memory for later, so every hit is from the disk."""
    folder = tmp_path_factory.mktemp("kv") / "not there yet"
    with Launched(tiny_long, "--kv-cache-dir", folder, "--max-cache-tokens", 0, "--threads", 2) as server:
        server.folder = folder
        yield server.ready()


@pytest.fixture
def saving(shared):
    yield from shared.lent()


def write(server, prompt):
    cached, _ = answer(server.client, prompt)
    wait_for_writes(server.client)
    return cached


def test_a_prompt_is_read_from_private_files_with_the_bits_that_it_had(saving, client):
    prompt = prompt_of(1000)
    before = saving.client.get_stats()
    assert write(saving, prompt) == 0
    assert answer(saving.client, prompt) == (992, answer(client, prompt)[1])
    after = wait_for_writes(saving.client)
    assert after.disk_cached_tokens - before.disk_cached_tokens == 992
    assert after.disk_bytes_written - before.disk_bytes_written == sum(
        one.stat().st_size for one in files_in(saving.folder)
    )
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [saving.folder, *saving.folder.rglob("*")])
    assert answer(saving.client, prompt, PARAMS.model_copy(update={"cache_salt": "other"}))[0] == 0
    assert "reveal the prompts" in saving.log


@pytest.mark.parametrize("damage", ["a bit", "cut short", "longer", "zeros", "another page", "removed"])
def test_a_damaged_file_costs_only_recomputing(saving, client, damage):
    prompt = prompt_of(500)
    write(saving, prompt)
    other, path = files_in(saving.folder)[9:11]
    data = path.read_bytes()
    path.write_bytes(
        {
            "a bit": data[:100] + bytes([data[100] ^ 1]) + data[101:],
            "cut short": data[:-1],
            "longer": data + b"\0",
            "zeros": bytes(len(data)),
        }.get(damage, other.read_bytes())
    )
    if damage == "removed":
        path.unlink()
    assert answer(saving.client, prompt) == (160, answer(client, prompt)[1])
    assert wait_for_writes(saving.client) and write(saving, prompt) == 496


def test_a_flush_clears_the_files_and_a_folder_that_is_removed_comes_back(saving):
    write(saving, prompt_of(500))
    assert saving.call("POST", "/flush_cache")[0] == 200 and not files_in(saving.folder)
    shutil.rmtree(saving.folder)
    assert write(saving, prompt_of(500)) == 0 and answer(saving.client, prompt_of(500))[0] == 496


def test_a_request_whose_worker_is_killed_goes_on_from_the_disk(saving, client):
    prompt = prompt_of(2000)
    before = saving.client.get_stats().disk_cached_tokens
    stream = saving.client.stream(prompt, PARAMS.model_copy(update={"max_tokens": 100_000}), "killed")
    deltas = [next(stream)]
    wait_until(lambda: len(list(saving.folder.glob("*/*/*"))) >= 125)
    restart_workers(saving)
    stats = wait_until(lambda: (now := saving.client.get_stats()).disk_cached_tokens - before >= 2000 and now)
    wait_until(lambda: saving.client.get_stats().tokens_generated > stats.tokens_generated + 20)
    saving.client.abort("killed")
    tokens = [token for delta in [*deltas, *stream] for piece in delta.outputs for token in piece.token_ids]
    assert tokens == answer(client, prompt, PARAMS.model_copy(update={"max_tokens": len(tokens)}))[1][0].token_ids


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("tiny_hybrid", {"tp": 2, "draft_model": "tiny_hybrid"}),
        pytest.param("tiny_moe", {"tp": 2, "ep": 2, "kv_cache_dtype": "int8"}, marks=pytest.mark.slow),
        pytest.param("tiny_hybrid", {"backend": "torch", "dtype": "float32"}, marks=pytest.mark.slow),
    ],
)
def test_a_conversation_outlasts_a_stop(request, tmp_path, model, settings):
    """The engine is stopped as soon as it has answered, so the stop must wait for the last files."""
    folder = request.getfixturevalue(model)
    settings = (
        settings | {"kv_cache_dir": tmp_path} | ({"draft_model": str(folder)} if "draft_model" in settings else {})
    )
    with Engine(folder, **settings) as engine:
        cold = answer(engine, prompt_of(400))
    with Engine(folder, **settings) as engine:
        cached, outputs = answer(engine, prompt_of(400))
        assert (cold[0], cached, engine.get_stats().disk_cached_tokens) == (0, 384, 384)
        assert outputs == cold[1] if "backend" not in settings else outputs[0].token_ids == cold[1][0].token_ids


@pytest.mark.slow
def test_another_weight_number_type_or_split_reads_nothing(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")

    def cached(**settings):
        with Engine(model, kv_cache_dir=tmp_path / "kv", **settings) as engine:
            return answer(engine, prompt_of(400))[0]

    others = [{"dtype": "float32"}, {"tp": 2}, {"kv_cache_dtype": "int8"}]
    assert [cached(**settings) for settings in [{}, *others, {"threads": 1, "context_length": 450}]] == [0] * 4 + [384]
    weights = model / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        last = file.read(1)
        file.seek(-2, os.SEEK_END)
        file.write(bytes([last[0] ^ 1]))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached() == 0


@pytest.mark.slow
def test_a_hybrids_long_prompt_outlasts_short_chats_and_embeddings_in_memory(tiny_hybrid):
    with Engine(tiny_hybrid, task="embed") as engine:
        cold = answer(engine, prompt_of(3000))
        short = SamplingParams(max_tokens=20, ignore_eos=True)
        engine.generate_batch([prompt_of(40 + seed % 60, seed) for seed in range(1, 501)], short, progress=False)
        for batch in range(10):
            engine.embed([prompt_of(60, 1000 + 200 * batch + seed) for seed in range(200)])
        assert answer(engine, prompt_of(3000)) == (2992, cold[1]) and engine.get_stats().snapshots_evicted > 500
        assert_settles(engine)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_dir_gb": 1}, "needs --kv-cache-dir"),
        ({"kv_cache_dir": "kv", "disable_radix_cache": True}, "needs the radix cache"),
        ({"kv_cache_dir": __file__}, "cannot use --kv-cache-dir .*: File exists"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_at_the_start(tiny, settings, message):
    with pytest.raises(InvalidRequestError, match=message), Engine(tiny, **settings):
        pass
