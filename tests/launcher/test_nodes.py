"""Launchers of several nodes, on threads, with children that only sleep."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from support.servers import free_ports, is_gone, wait_until
from support.stand_ins import make_args, say
from vsgl import EngineError, EngineState, ModelLoadError
from vsgl.checkpoint.digests import worker_sources
from vsgl.launcher import follower
from vsgl.launcher import leader as leader_module
from vsgl.launcher.child_process import terminate
from vsgl.launcher.follower import Follower
from vsgl.launcher.keeper import Keeper
from vsgl.launcher.starter import Starter
from vsgl.protocol.supervision import Failed
from vsgl.runtime import log_output


class Cluster:
    def __init__(self, count, checkpoint, folder, held):
        self.settings = {"tp": count, "nnodes": count, "dist_init_addr": f"127.0.0.1:{free_ports(3)}"}
        self.checkpoint, self.folder, self.held = checkpoint, folder, held
        self.pool, self.joined = held.enter_context(ThreadPoolExecutor(8)), 0

    def join(self, rank, **identity):
        self.joined += 1
        args = make_args(f"{self.folder}/n{self.joined}", self.checkpoint, node_rank=rank, **self.settings)
        node = Follower(args, Keeper(self.held), Starter())
        node.report = replace(node.report, identity=node.report.identity | identity)
        node.cut, node.quit, send, drain = False, False, node.leader.send, node.leader.drain
        node.leader.send = lambda report: 1 / 0 if node.quit else node.cut or send(report)
        node.leader.drain = lambda: [order for order in drain() if not node.cut]
        node.ended = self.pool.submit(node.run)
        self.held.callback(self.leave, node)
        return node

    def leave(self, node):
        node.quit = True
        node.ended.exception()
        terminate(node.workers)
        node.leader.close(), node.watchdog.inbox.close()


def worker_of(node, other_than=None):
    return wait_until(lambda: next((one.info.pid for one in node.workers if one.info.pid != other_than), None))


@pytest.fixture
def cluster(supervise, tiny, run_folder):
    with ExitStack() as held:

        def start(count, **settings):
            made = Cluster(count, tiny, run_folder, held)
            return made, supervise(tiny, **made.settings, **settings)

        yield start


def test_three_nodes_start_together_restart_together_and_stop_together(cluster):
    hosts, leader = cluster(3)
    second, third = hosts.join(1), hosts.join(2)
    leader.load()
    heard, drain = set(), leader._leader.hub.drain
    leader._leader.hub.drain = lambda: [heard.add(message[0]) or message for message in drain()]
    before, spare = worker_of(second), hosts.join(1)
    wait_until(lambda: len(heard) == 3)
    os.kill(worker_of(third), signal.SIGKILL)
    leader.load(restarts=1)
    assert worker_of(second, before) and is_gone(before) and "on node 2, worker 2" in leader.status.last_error
    assert not spare.workers  # Its place is taken.
    leader.stop(0)
    assert second.ended.result(30) is third.ended.result(30) is None


def test_a_node_that_differs_is_refused_and_named_once(cluster, caplog):
    hosts, leader = cluster(2)
    for _ in range(2):
        with pytest.raises(EngineError, match=r"the version of torch is 1\.0 on node 1"):
            hosts.join(1, **{"the version of torch": "1.0"}).ended.result(30)
    log_output.flush()
    assert caplog.text.count("refused node 1") == 1 and not leader.status.processes


def test_an_error_on_another_node_ends_the_first_start_on_both(cluster):
    hosts, leader = cluster(2)
    second = hosts.join(1)
    say(second.args, Failed("no such tensor", pid=worker_of(second)))
    with pytest.raises(ModelLoadError, match="on node 1, worker 1 failed: no such tensor"):
        leader.wait_until_ready()
    leader.stop(0)
    assert "node 0 says" in str(second.ended.exception(30))


def test_a_cut_link_stops_the_engine_core_then_refuses_requests_until_it_is_back(cluster, monkeypatch):
    hosts, leader = cluster(2, watchdog_timeout=0.1)
    second = hosts.join(1)
    leader.load()
    worker, second.cut = worker_of(second), True
    with monkeypatch.context() as patch:
        for module in (leader_module, follower):
            patch.setattr(module, "LOST_SECONDS", 1)
        wait_until(lambda: leader.status.state is EngineState.LOADING and is_gone(worker))
    assert leader.status.last_error == "node 1 is out of reach" and len(leader.status.processes) == 1
    second.cut = False
    leader.load(restarts=1)
    assert leader.status.state is EngineState.READY and worker_of(second, worker)


def test_a_node_drops_its_workers_when_node_0_has_none(cluster):
    hosts, leader = cluster(2)
    second = hosts.join(1)
    leader.load()
    worker = worker_of(second)
    for restarts in range(3):
        leader.kill("scheduler", restarts)
    wait_until(lambda: leader.error and second.report.engine_core_id is None and not second.workers and is_gone(worker))


def test_nodes_compare_all_the_source_that_a_worker_loads():
    modules = "vsgl.worker_proc.main, vsgl.kernels.cpu"
    listing = "(module.__file__ for name, module in sys.modules.items() if name.startswith('vsgl.'))"
    program = f"import sys, {modules}; print(*filter(None, {listing}), sep='\\n')"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).splitlines()
    assert len(loaded) > 40 and set(map(Path, loaded)) <= set(worker_sources())
