import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support.oracle import random_tokens
from support.servers import ENDLESS, Launched, assert_settles, wait_until
from support.soak_model import write_soak_model
from vsgl import EngineUnavailableError, GenerationError, SamplingParams
from vsgl.launcher.supervisor import BACKOFF_SECONDS

SEEDED = SamplingParams(max_tokens=30, seed=0, ignore_eos=True)


def test_a_request_that_keeps_crashing_the_worker_fails_alone(client, tiny_long):
    """The test plays the kernel's OOM killer: it kills any worker whose KV grows past a limit."""
    with ThreadPoolExecutor() as pool, Launched(tiny_long, "--chunked-prefill-size", 256) as server:
        neighbour = pool.submit(server.ready().client.generate, "hello", ENDLESS, "neighbour")
        wait_until(lambda: server.client.get_stats().tokens_generated)
        poison = pool.submit(server.client.generate, random_tokens(90_000, seed=0), SEEDED)
        kills = 0
        while wait_until(lambda: poison.done() or server.client.get_stats().pages_cached > 250) and not poison.done():
            os.kill(server.child("worker-0"), signal.SIGKILL)
            kills += 1
            wait_until(lambda: server.client.get_stats().restarts == kills)  # noqa: B023
        assert kills == 4 and isinstance(poison.exception(), GenerationError)
        assert "crashed 4 times" in str(poison.exception())

        tokens = server.client.get_stats().tokens_generated
        wait_until(lambda: server.client.get_stats().tokens_generated > tokens + 20)
        server.client.abort("neighbour")
        survived = neighbour.result().outputs[0].token_ids
        expected = client.generate("hello", ENDLESS.model_copy(update={"max_tokens": len(survived)}))
        assert survived == expected.outputs[0].token_ids
        assert_settles(server.client)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork server")
def test_a_stream_outlasts_a_forked_restart_the_fork_servers_death_and_a_restart_without_it(tiny_long):
    with ThreadPoolExecutor() as pool, Launched(tiny_long) as server:
        client = server.ready().client
        request = pool.submit(client.generate, "hello", ENDLESS, "long")

        def kill_and_go_on(name, restarts):
            os.kill(server.child(name), signal.SIGKILL)
            wait_until(lambda: client.get_stats().restarts == restarts and client.get_health().status == "healthy", 200)
            tokens = client.get_stats().tokens_generated
            wait_until(lambda: client.get_stats().tokens_generated > tokens + 20)

        fork_server = server.child("fork-server")
        kill_and_go_on("worker", restarts=1)
        worker = psutil.Process(server.child("worker"))
        assert worker.ppid() == fork_server
        kill_and_go_on("fork-server", restarts=1)
        worker.kill()
        wait_until(lambda: server.child("worker"))
        kill_and_go_on("scheduler", restarts=3)
        client.abort("long")
        survived = request.result().outputs[0].token_ids
        expected = client.generate("hello", ENDLESS.model_copy(update={"max_tokens": len(survived)}))
        assert survived == expected.outputs[0].token_ids and "Traceback" not in server.log


def test_restarts_are_bounded_and_then_every_request_is_answered(tiny_long):
    with ThreadPoolExecutor() as pool, Launched(tiny_long) as server:
        request = pool.submit(server.ready().client.generate, "hello", ENDLESS)
        wait_until(lambda: server.client.get_stats().tokens_generated)

        def kill_on_sight():
            with suppress(ProcessLookupError):
                if worker := server.child("worker-0"):
                    os.kill(worker, signal.SIGKILL)
            return request.done()

        wait_until(kill_on_sight, 60)
        assert isinstance(request.exception(), EngineUnavailableError) and "gave up" in str(request.exception())
        status, health = server.get("/health")
        assert (status, health["status"], health["state"]) == (503, "unhealthy", "error")
        assert "worker 0" in health["last_error"] and len(server.children()) == 1
        assert server.get("/stats")[1]["restarts"] >= len(BACKOFF_SECONDS)
        assert server.complete(prompt="hello")[0] == 503
        server.process.terminate()
        assert server.process.wait(20) == 1


@contextmanager
def held_by_a_debugger(pid):
    """Freeze a process's main thread. Unlike SIGSTOP this leaves the others running, as a deadlock would."""
    ptrace, seize, interrupt = ctypes.CDLL(None).ptrace, 0x4206, 0x4207
    if sys.platform != "linux" or ptrace(seize, pid, None, None) or ptrace(interrupt, pid, None, None):
        pytest.skip("needs ptrace")
    yield
    while os.WIFSTOPPED(os.waitpid(pid, 0)[1]):  # Its parent hears of its death only after its tracer.
        pass


def test_the_watchdog_spares_a_long_step_but_not_a_silent_worker(tiny_long):
    flags = ["--watchdog-timeout", 1, "--step-target-ms", 0, "--chunked-prefill-size", 100_000]
    with ThreadPoolExecutor() as pool, Launched(tiny_long, *flags) as server:
        client = server.ready().client
        answers, length, seconds = set(), 10_000, 0
        while seconds < 3:  # Longer than a worker with no step may be silent.
            length += length // 2
            step = pool.submit(client.generate, random_tokens(length, seed=length), SamplingParams(max_tokens=1))
            while not wait([step], timeout=0.1).done:
                answers.add(server.get("/health")[0])
            seconds = step.result().metrics.finish_time - step.result().metrics.scheduled_time
        assert answers == {200} and client.get_stats().restarts == 0

        expected = client.generate("hello", SEEDED)
        worker = server.child("worker-0")
        with held_by_a_debugger(worker):
            request = pool.submit(client.generate, "hello", SEEDED)
            wait_until(lambda: "hung" in server.log, 120)
        assert request.result().outputs == expected.outputs
        assert "worker 0 hung" in client.get_health().last_error


BUG = """
import os
class BreaksOnce:
    def order(self, waiting, running):
        if not os.path.exists(__file__ + ".ran"):
            open(__file__ + ".ran", "w")
            waiting[0].tokens = None
        return waiting
"""


def test_a_bug_in_a_child_costs_no_request_and_stats_survive_the_tokenizer_process(tiny, tmp_path):
    (tmp_path / "policy.py").write_text(BUG)
    with Launched(tiny, "--schedule-policy", tmp_path / "policy.py:BreaksOnce") as server:
        assert server.ready().client.generate("hello", SEEDED).finished
        assert "the scheduler process failed: TypeError" in server.log and server.log.count("Traceback") == 1
        time.sleep(2)  # The launcher's copy of the stats is up to a second old.
        os.kill(server.child("tokenizer"), signal.SIGKILL)
        wait_until(lambda: server.get("/stats")[1].get("restarts") == 2)
        stats = server.client.get_stats()
        assert (stats.requests_processed, stats.tokens_generated, stats.avg_tokens_per_step) == (1, 30, 1)
        assert stats.peak_memory_mb > 100 and stats.uptime_seconds > 0


@pytest.mark.slow
def test_a_short_soak_loses_nothing(tmp_path):
    script = Path(__file__).parents[2] / "scripts/soak.py"
    flags = [
        *write_soak_model(tmp_path),
        "--seconds",
        "10",
        "--kills",
        "2",
        "--disk-mb",
        "8",
        "--max-cache-tokens",
        "1000",
    ]
    figures = json.loads(subprocess.check_output([sys.executable, script, *flags]))
    assert figures["disk"]["tokens_read"] and figures["disk"]["files_damaged"] and figures["disk"]["written_mb"] > 1
    assert figures["restarts"] == 2 and figures["completed"] and figures["left_early"]
    assert figures["drafts"] and figures["image_tokens"]
