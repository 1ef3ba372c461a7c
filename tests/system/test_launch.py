"""Starting and stopping, as a user does it."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support.checkpoints import SMOLLM, copy_checkpoint, real_model
from support.servers import LAUNCH, Launched, is_gone, wait_until
from vsgl import Client, Engine, EngineError, InvalidRequestError, ModelLoadError, SamplingParams
from vsgl.runtime.config import EngineConfig


def refusal(*flags, **popen):
    result = subprocess.run([LAUNCH, *map(str, flags)], capture_output=True, text=True, timeout=120, **popen)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr.partition("vsgl-launch: error: ")[2]


@pytest.mark.slow
def test_a_real_model_answers_sensibly_and_ctrl_c_exits_cleanly(tmp_path):
    real_model(SMOLLM)
    with Launched(SMOLLM, cwd=tmp_path, process_group=0) as server, Client(port=server.ready().port) as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        deltas = list(client.chat(question, SamplingParams(temperature=0, max_tokens=60), stream=True))
        assert "Paris" in "".join(delta.outputs[0].text for delta in deltas)
        assert len(deltas) > 3 and deltas[-1].outputs[0].finish_reason == "stop"
        children = server.children()
        os.killpg(server.process.pid, signal.SIGINT)  # As a terminal sends it.
        assert server.process.wait(20) == 0
        assert all(map(is_gone, children)) and "Traceback" not in server.log
        assert not Path(server.endpoint.removeprefix("ipc://")).exists()


@pytest.mark.parametrize("latest", ["scheduler", pytest.param("worker", marks=pytest.mark.slow)])
def test_ctrl_c_while_loading_exits_cleanly(tiny, latest):
    """The scheduler starts while the fork server is still importing."""
    with Launched(tiny) as server:
        wait_until(lambda: server.child(latest), 200)
        children = [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0
        assert all(map(is_gone, children)) and "Traceback" not in server.log


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_it_starts_on_one_core_with_a_long_tmpdir_and_a_tcp_endpoint(tiny, tmp_path, unused_port):
    long_folder = tmp_path / ("x" * 120)
    long_folder.mkdir()
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        server = Launched(
            tiny, "--endpoint", f"tcp://localhost:{unused_port}", env=os.environ | {"TMPDIR": str(long_folder)}
        )
    finally:
        os.sched_setaffinity(0, allowed)
    with server:
        assert server.ready().client.generate("hello", SamplingParams(max_tokens=1)).finished
        assert "threads a rank: 1" in server.log


def test_only_workers_load_torch(server):
    for role, loads in {"tokenizer": False, "scheduler": False, "worker-0": True}.items():
        maps = Path(f"/proc/{server.child(role)}/maps")
        if not maps.exists():
            pytest.skip("needs /proc")
        assert ("libtorch" in maps.read_text()) == loads and "libtriton" not in maps.read_text()


@pytest.mark.skipif(not psutil.LINUX, reason="needs the fork server")
def test_a_worker_is_a_fork_of_a_server_that_has_torch_and_no_thread(server):
    parent = psutil.Process(server.child("worker-0")).parent()
    assert parent.pid == server.child("fork-server") and parent.num_threads() == 1
    assert any("libtorch" in part.path for part in parent.memory_maps())


def test_a_host_open_to_the_network_with_no_key_is_warned_of(caplog):
    for settings, warned in [({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "api_key": "k"}, False), ({}, False)]:
        caplog.clear()
        with pytest.raises(InvalidRequestError):  # Before anything is served.
            Engine("./no-such-folder", port=0, endpoint="none", **settings)
        assert ("--api-key" in caplog.text) == warned


def test_help_lists_every_setting():
    text = subprocess.check_output([LAUNCH, "--help"], text=True)
    assert all("--" + name.replace("_", "-") in text for name in EngineConfig.model_fields)


def test_a_bad_setting_is_named(tiny):
    assert refusal("--max-concurrent", "0").startswith("--max-concurrent: Input should be greater")
    assert "--shared-key" in refusal("--port", 0, "--endpoint", "tcp://0.0.0.0:5555")
    with pytest.raises(InvalidRequestError, match="max_concurent"):
        Engine(tiny, max_concurent=3)


def test_an_api_key_of_white_space_is_refused(monkeypatch):
    assert refusal("--model", "./gone", "--port", 0, "--api-key", " ").startswith("--api-key: the API key is only")
    monkeypatch.setenv("VSGL_API_KEY", " \n")
    with pytest.raises(InvalidRequestError, match="VSGL_API_KEY"):
        Engine("./gone")


def test_a_model_that_cannot_be_had_gives_a_command_that_works(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    for flags, why in [
        ([], "Qwen/Qwen3-0.6B"),
        (["--model", "./gone"], "no such folder"),
        (["--model", tmp_path], "config.json"),
    ]:
        reason, advice = refusal("--port", 0, *flags, env=offline).splitlines()
        assert why in reason and advice.endswith(f"vsgl-launch --model {SMOLLM}")


def test_a_port_or_endpoint_in_use_is_refused_before_the_model_loads(server):
    assert f"{server.port}: Address already in use" in refusal("--model", "./gone", "--port", server.port)
    assert "another engine" in refusal("--model", "./gone", "--port", 0, "--endpoint", server.endpoint)


def test_an_endpoint_that_cannot_be_one_is_refused_and_harms_no_file(tiny, tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    (tmp_path / "engine.lock").mkdir()
    for endpoint, named in [
        ("inproc://engine", "must be ipc://PATH or tcp://HOST:PORT"),
        (f"ipc://{notes}", "would replace a file"),
        (f"ipc://{tmp_path}/gone/engine", "No such file or directory"),
        (f"ipc://{tmp_path}/engine", "Is a directory"),
    ]:
        with pytest.raises(EngineError, match=named):
            Engine(tiny, endpoint=endpoint)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("broken", ["config.json", "tokenizer.json"])
def test_a_broken_checkpoint_is_named_and_leaves_no_process(tiny, tmp_path, broken):
    folder, before = copy_checkpoint(tiny, tmp_path), psutil.Process().children()
    (folder / broken).write_bytes((folder / broken).read_bytes()[:100])
    with pytest.raises(ModelLoadError, match=broken.removesuffix(".json")):
        Engine(folder)
    assert psutil.Process().children() == before
