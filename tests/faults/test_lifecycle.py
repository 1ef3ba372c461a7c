import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import vsgl
from support.checkpoints import copy_checkpoint, edit_json
from support.servers import ENDLESS, Launched, is_gone, wait_until
from vsgl import Engine, EngineState, EngineUnavailableError, SamplingParams

PROGRAM = """
import os, sys, vsgl
engine = vsgl.Engine(sys.argv[1], backend="torch")
stream = engine.stream("hello", vsgl.SamplingParams(ignore_eos=True))
next(stream)
for uses_it in (True, False):  # A fork can use the engine, and its exit stops neither that nor the stream.
    if os.fork() == 0:
        stream.close()
        sys.exit(uses_it and not engine.generate("hello", vsgl.SamplingParams(max_tokens=1)).finished)
    assert os.wait()[1] == 0
assert engine.get_stats().requests_aborted == 0
print(*(process.pid for process in engine.get_health().processes), engine.endpoint, flush=True)
sys.stdin.read()
raise RuntimeError("and nobody shuts the engine down")
"""


def test_sigterm_drains_and_a_second_signal_stops_at_once(tiny_long):
    with ThreadPoolExecutor() as pool, Launched(tiny_long) as server:
        client = server.ready().client
        endless = pool.submit(server.complete, prompt="hello", max_tokens=150_000, ignore_eos=True)
        wait_until(lambda: client.get_stats().requests_running)
        stream = client.stream("hello", SamplingParams(max_tokens=500, ignore_eos=True))
        next(stream)
        children = server.children()
        for sent in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):  # Ctrl-Z and `kill %1`: any thread may get it.
            server.process.send_signal(sent)
        wait_until(lambda: server.get("/health")[1]["state"] == "draining")
        assert server.get("/health")[0] == server.complete(prompt="hello")[0] == 503
        assert sum(len(delta.outputs[0].token_ids) for delta in stream) == 499

        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 0
        status, body = endless.result()
        assert status == 503 and "shut down" in body["error"]["message"]
        assert all(map(is_gone, children)) and "Traceback" not in server.log


def test_engines_work_twice_in_a_running_event_loop_and_free_everything(tiny_long):
    async def notebook_cell(**settings):
        engine = Engine(tiny_long, backend="torch", **settings)
        assert engine.state is EngineState.READY
        assert engine.generate("hello", SamplingParams(max_tokens=1), timeout=60).finished
        request = asyncio.create_task(engine.generate_async("hello", ENDLESS))
        await asyncio.sleep(0)
        wait_until(lambda: (stats := engine.get_stats()).tokens_generated > 1 or stats.requests_timeout)
        engine.shutdown(timeout=1 if settings else 0.1)
        engine.shutdown()
        assert (engine.state, engine.get_health().status) == (EngineState.SHUTDOWN, "unhealthy")
        with pytest.raises(EngineUnavailableError):
            engine.generate("hello")
        return (await asyncio.gather(request, return_exceptions=True))[0]

    me = psutil.Process()
    children, ended = me.children(), asyncio.run(notebook_cell())
    assert isinstance(ended, EngineUnavailableError) and "shut down before" in str(ended)
    files = me.num_fds()
    assert isinstance(asyncio.run(notebook_cell(request_timeout=0.5, port=0)), vsgl.TimeoutError)
    assert me.children() == children
    wait_until(lambda: me.num_fds() <= files + 2)  # libuv keeps one pipe for the life of a process.


@pytest.mark.parametrize("ending", ["exception", pytest.param("kill", marks=pytest.mark.slow)])
def test_no_child_outlives_the_program_that_made_an_engine(tiny, ending):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM, tiny], text=True, **pipes) as program:
        *children, endpoint = program.stdout.readline().split()
        if ending == "kill":
            program.kill()
        program.stdin.close()
        program.wait(20)
        wait_until(lambda: all(is_gone(int(pid)) for pid in children), 5)
    assert len(children) == 3 and not os.path.exists(os.path.dirname(endpoint.removeprefix("ipc://")))


@pytest.mark.slow
def test_of_two_servers_started_together_one_wins_and_its_kill_blocks_nothing(tiny, unused_port):
    with Launched(tiny, "--port", unused_port) as first, Launched(tiny, "--port", unused_port) as second:
        wait_until(lambda: first.process.poll() or second.process.poll())
        loser, winner = (first, second) if first.process.poll() else (second, first)
        assert "already in use" in loser.log
        assert winner.ready().complete(prompt="hello")[0] == 200
        winner.process.kill()
        winner.process.wait()
        with Launched(tiny, "--port", unused_port) as third:
            third.ready()
            assert winner.client.generate("the same client", SamplingParams(max_tokens=1)).finished


@pytest.mark.slow
def test_a_failed_start_of_several_ranks_names_its_cause_once(tiny, tmp_path):
    edit_json(copy_checkpoint(tiny, tmp_path) / "config.json", num_hidden_layers=3)
    with Launched(tmp_path, "--tp", 2) as server:
        assert server.process.wait(60) == 1
        notices = min(1, server.log.count("using AMX")) + server.log.count("INFO sampling")
        assert server.log.count("has no tensor") == 1 and len(server.log.splitlines()) <= 4 + notices


@pytest.mark.slow
def test_several_ranks_start_on_a_host_whose_name_does_not_resolve(tiny):
    # In a namespace of its own, so that the machine keeps its name.
    renamed = ["unshare", "--uts", "sh", "-c", 'hostname nowhere.invalid && exec "$@"', "-"]
    if sys.platform != "linux" or subprocess.run([*renamed, "true"], capture_output=True).returncode:
        pytest.skip("needs a UTS namespace")
    with Launched(tiny, "--tp", 2, "--collectives", "gloo", prefix=renamed) as server:
        assert server.ready().complete(prompt="hello")[0] == 200
