"""The model's files change while the engine runs, and then a process dies."""

import math
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file

from support.checkpoints import copy_checkpoint, edit_json, edit_tensors, write_checkpoint
from support.logits import assert_same_logits, our_logits
from support.servers import ENDLESS, wait_until
from support.stand_ins import make_args
from vsgl import Engine, EngineState, EngineUnavailableError, ModelLoadError, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.launcher.pinning import pin_checkpoints
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

WEIGHTS = "model.safetensors"


def negate_head(folder):
    return edit_tensors(folder, {"lm_head.weight": -load_file(folder / WEIGHTS)["lm_head.weight"]})


def kill(engine, role):
    os.kill(next(child.pid for child in engine.get_health().processes if child.role == role), signal.SIGKILL)


def greedy(tokens):
    return ENDLESS.model_copy(update={"max_tokens": tokens})


@pytest.fixture
def pin(tmp_path):
    with ExitStack() as held:
        yield lambda folder: pin_checkpoints(make_args(tmp_path / "run", folder), held).checkpoint


def test_an_answer_keeps_its_model_when_the_files_are_replaced_and_moved(client, tiny_long, tmp_path):
    folder = copy_checkpoint(tiny_long, tmp_path / "model")
    with ThreadPoolExecutor() as pool, Engine(folder, threads=1) as engine:
        request = pool.submit(engine.generate, "hello", ENDLESS, "open")
        wait_until(lambda: engine.get_stats().tokens_generated)
        edit_json(negate_head(folder) / "config.json", rope_parameters={"rope_theta": 7.0})
        folder.rename(tmp_path / "moved")
        kill(engine, "worker")
        wait_until(lambda: engine.get_stats().restarts)
        before = engine.get_stats().tokens_generated
        assert engine.generate("hello", SamplingParams(regex="yes|no")).outputs[0].text in ("yes", "no")
        wait_until(lambda: engine.get_stats().tokens_generated > before + 30)
        engine.abort("open")
        tokens = request.result().outputs[0].token_ids
        assert tokens == client.generate("hello", greedy(len(tokens))).outputs[0].token_ids

        # A shutdown with no deadline lets the last request finish, and then returns.
        stream = engine.stream("hello", greedy(200))
        first = next(stream)
        stopping = pool.submit(engine.shutdown, math.inf)
        assert sum(len(delta.outputs[0].token_ids) for delta in [first, *stream]) == 200
        stopping.result(60)
        assert engine.state is EngineState.SHUTDOWN


def test_open_requests_fail_with_the_reason_when_the_weights_are_overwritten(tiny_long, tmp_path):
    folder = copy_checkpoint(tiny_long, tmp_path / "model")
    other = negate_head(copy_checkpoint(tiny_long, tmp_path / "other"))
    with ThreadPoolExecutor() as pool, Engine(folder, backend="torch", dtype="bfloat16", threads=1) as engine:
        before = engine.generate("hello", greedy(8)).outputs
        shutil.copyfile(other / WEIGHTS, folder / WEIGHTS)
        assert engine.generate("hello", greedy(8)).outputs == before  # The worker has no part of the file mapped.
        request = pool.submit(engine.generate, "hello", ENDLESS)
        wait_until(lambda: engine.get_stats().requests_running)
        kill(engine, "worker")
        with pytest.raises(EngineUnavailableError, match=f"{folder / WEIGHTS} has been overwritten"):
            request.result(60)
        assert engine.state is EngineState.ERROR


def test_a_pinned_model_outlives_its_folder(pin, tmp_path):
    original = write_checkpoint(tmp_path / "original", save={"max_shard_size": "300KB"})
    pinned = pin(folder := copy_checkpoint(original, tmp_path / "model"))
    shutil.rmtree(folder)
    assert_same_logits(pinned, reference=original)


def test_a_worker_notices_weights_that_are_written_while_it_loads(pin, tiny, tmp_path):
    checkpoint = Checkpoint(pin(folder := copy_checkpoint(tiny, tmp_path / "model")))
    assert checkpoint.tensors
    with (folder / WEIGHTS).open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\0\0")
    with pytest.raises(ModelLoadError, match="has been overwritten"):
        load_model(EngineConfig(), checkpoint)


def test_errors_name_the_users_folder(pin, tmp_path):
    folder = write_checkpoint(tmp_path / "model", save={"max_shard_size": "300KB"})
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ModelLoadError, match=f"cannot read {shard}"):
        our_logits(pin(folder), [])
    shard.unlink()
    with pytest.raises(ModelLoadError, match=f"No such file.*{shard}"):
        pin(folder)
