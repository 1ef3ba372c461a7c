"""Each signal to each process, in each phase. A few of them are in the first tier, and the rest in the second."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from support.oracle import random_tokens
from support.servers import ENDLESS, Launched, assert_settles, is_gone, wait_until
from vsgl import Engine, EngineUnavailableError, SamplingParams
from vsgl.protocol.outputs import join

SEEDED = {"seed": 1, "ignore_eos": True, "logprobs": 1, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
REQUESTS = [
    (random_tokens(40, seed=0), SamplingParams(max_tokens=160, n=2, **SEEDED)),
    (random_tokens(3000, seed=1), SamplingParams(max_tokens=160, prompt_logprobs=0, **SEEDED)),
]
PHASES = ("load", "prefill", "decode", "drain")


def cases(victims, first_tier):
    """A server takes its hits in turn, one in each phase. Only a killed launcher needs a new server each time."""
    for name, victim, tp in itertools.product(("KILL", "STOP"), victims, (1, 2)):
        if victim == "worker-1" and tp == 1:
            continue
        series = [(phase,) for phase in PHASES] if (name, victim) == ("KILL", "launcher") else [PHASES]
        series += [(phase,) for phase in PHASES if f"{name} {victim} {phase} {tp}" in first_tier]
        for phases in dict.fromkeys(series):
            label = f"{name} {victim} {'+'.join(phases)} {tp}"
            marks = [] if label in first_tier else [pytest.mark.slow]
            yield pytest.param(signal.Signals["SIG" + name], victim, phases, tp, id=label, marks=marks)


def essence(output):
    return output.outputs, output.prompt_logprobs


@cache
def undisturbed(folder, tp):
    with Engine(folder, tp=tp) as engine:
        return [essence(engine.generate(*request)) for request in REQUESTS]


class Scene:
    """A server that is brought to a phase, with streams open, and then hit."""

    def __init__(self, folder, tp):
        self.server, self.tp = Launched(folder, "--tp", tp, "--chunked-prefill-size", 100), tp
        self.pool = ThreadPoolExecutor(8)

    def open_streams(self):
        client = self.server.client or self.server.ready().client
        client.flush_cache()  # The phases are told apart by how many pages are cached.
        wait_until(lambda: not client.get_stats().pages_cached)
        self.streams = [self.pool.submit(list, client.stream(*request)) for request in REQUESTS]
        # However slow the test is, this one keeps the engine busy and a drain going.
        self.anchor = self.pool.submit(client.generate, "hello", ENDLESS, "anchor")
        return client

    def hit(self, how, victim, phase):
        server = self.server
        if phase == "load":
            wait_until(lambda: len(server.children()) == 2 + self.tp and server.child(f"worker-{self.tp - 1}"), 200)
        else:
            client = self.open_streams()
            wait_until(lambda: client.get_stats().pages_cached > 50)
            if phase != "prefill":
                wait_until(lambda: client.get_stats().pages_cached > 3000 // 16 + 10)
            if phase == "drain":
                server.process.terminate()
                wait_until(lambda: client.get_health().state == "draining")
        self.children, self.tokenizer = server.children(), server.child("tokenizer")
        os.kill(server.process.pid if victim == "launcher" else server.child(victim), how)

    def finish_streams(self):
        results = [stream.result() for stream in self.streams]
        for deltas in results:
            assert [delta.finished for delta in deltas].count(True) == 1
            assert sum(delta.prompt_logprobs is not None for delta in deltas) <= 1
        self.server.client.abort("anchor")
        assert self.anchor.result().outputs[0].finish_reason == "abort"
        return [essence(join(deltas)) for deltas in results]

    def assert_ends_well(self, phase, restarts):
        server = self.server
        if phase == "drain":
            assert server.process.wait(20) == 0
        else:
            assert_settles(server.client)
            assert (server.get("/health")[1]["status"], server.get("/stats")[1]["restarts"]) == ("healthy", restarts)
        assert not restarts or all(is_gone(pid) for pid in self.children if pid != self.tokenizer)
        assert "Traceback" not in server.log


@pytest.fixture
def scene(tiny_long, tp):
    scene = Scene(tiny_long, tp)
    with scene.pool, scene.server:
        yield scene


CASE = ("how", "victim", "phases", "tp")
CORE_CASES = cases(["worker-0", "worker-1", "scheduler"], {"STOP scheduler prefill 1"})


@pytest.mark.parametrize(CASE, list(CORE_CASES))
def test_streams_go_on_with_the_same_tokens(scene, tiny_long, how, victim, phases, tp):
    server = scene.server
    for restarts, phase in enumerate(phases, 1):
        scene.hit(how, victim, phase)
        if phase == "load":
            scene.open_streams()
        elif phase != "drain":
            wait_until(lambda: server.get("/health")[1]["status"] == "degraded")
            status, health = server.get("/health")
            assert status == 200 and victim.replace("-", " ") in health["last_error"]
        assert scene.finish_streams() == undisturbed(tiny_long, tp)
        scene.assert_ends_well(phase, restarts)


@pytest.mark.parametrize(CASE, list(cases(["tokenizer"], {"KILL tokenizer decode 1"})))
def test_clients_hear_that_the_tokenizer_process_is_gone_and_then_work_again(scene, how, victim, phases, tp):
    server = scene.server
    for restarts, phase in enumerate(phases, 1):
        scene.hit(how, victim, phase)
        if phase == "load":
            server.ready()
        else:
            health = scene.pool.submit(server.get, "/health")
            error = scene.anchor.exception(timeout=2 if how == signal.SIGKILL else 10)
            assert isinstance(error, EngineUnavailableError)
            assert phase == "drain" or health.result()[1]["status"] != "healthy"
        if phase in ("prefill", "decode"):
            wait_until(lambda: server.get("/health")[1]["status"] == "healthy")
        scene.assert_ends_well(phase, restarts)


@pytest.mark.parametrize(CASE, list(cases(["launcher"], {"KILL launcher decode 1"})))
def test_nothing_outlives_the_launcher_and_a_paused_one_harms_nothing(scene, tiny_long, how, victim, phases, tp):
    for phase in phases:
        scene.hit(how, victim, phase)
        if how == signal.SIGKILL:
            wait_until(lambda: all(map(is_gone, scene.children)), 5)
            assert phase == "load" or isinstance(scene.anchor.exception(timeout=2), EngineUnavailableError)
            return
        time.sleep(4)  # Longer than a child may be stopped.
        scene.server.process.send_signal(signal.SIGCONT)
        if phase == "load":
            scene.open_streams()
        assert scene.finish_streams() == undisturbed(tiny_long, tp)
        scene.assert_ends_well(phase, restarts=0)
