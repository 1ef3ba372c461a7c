"""Where ranks run and how many threads they get, on made-up machines."""

import os
from types import SimpleNamespace

import psutil
import pytest

from support.servers import Launched
from vsgl.runtime import host
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc import placement
from vsgl.worker_proc.choices import count_threads
from vsgl.worker_proc.placement import place_rank


def cores(count, threads=1, node=0, capacity=None, l3=True):
    return [SimpleNamespace(threads=threads, node=node, capacity=capacity, l3=l3)] * count


def write_sysfs(root, machine, numbers):
    """A core's threads get neighbouring numbers."""
    numbers = iter(numbers)
    for core in machine:
        siblings = [next(numbers) for _ in range(core.threads)]
        for number in siblings:
            folder = root / f"sys/devices/system/cpu/cpu{number}"
            for name in ("topology", f"node{core.node}", f"cache/index{3 if core.l3 else 2}"):
                (folder / name).mkdir(parents=True)
            (folder / "topology/thread_siblings_list").write_text(f"{siblings[0]}-{siblings[-1]}\n")
            if core.capacity:
                (folder / "cpu_capacity").write_text(f"{core.capacity}\n")


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Gives the CPUs that each rank ends up with, the threads of a rank, and what was logged."""

    def place(machine, mask=None, quota=None, **settings):
        logical = range(sum(core.threads for core in machine))
        write_sysfs(tmp_path, machine, logical)
        if quota:
            for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota}00 100"}.items():
                (tmp_path / name).parent.mkdir(parents=True)
                (tmp_path / name).write_text(text)
        masks, lines, threads = [], [], set()
        monkeypatch.setattr(host, "ROOT", tmp_path)
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: len(machine))
        monkeypatch.setattr("torch.multiprocessing.cpu_count", lambda: len(logical))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: masks[-1], raising=False)
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: masks.__setitem__(-1, cpus), raising=False)
        monkeypatch.setattr(placement.log, "info", lambda text, *values: lines.append(text % values))
        config = EngineConfig(**settings)
        for rank in config.local_ranks:
            masks.append(set(mask or logical))
            threads.add(count_threads(place_rank(config, rank)))
        (count,) = threads
        return [sorted(cpus) for cpus in masks], count, "\n".join(lines)

    return place


def spans(*bounds):
    return [list(range(*pair)) for pair in bounds]


TWO_SOCKETS = cores(8, threads=2) + cores(8, threads=2, node=1)
FOUR_NODES = [core for node in (0, 1, 4, 5) for core in cores(4, node=node)]
TWO_HOSTS = {"nnodes": 2, "node_rank": 1, "dist_init_addr": "127.0.0.1:5000", "shared_key": "k" * 16}


@pytest.mark.parametrize(
    ("machine", "settings", "cpus", "threads"),
    [
        (TWO_SOCKETS, {"tp": 2}, spans((0, 16), (16, 32)), 8),
        (TWO_SOCKETS, {"tp": 4}, spans((0, 16), (0, 16), (16, 32), (16, 32)), 4),
        (TWO_SOCKETS, {"tp": 3}, spans((0, 16), (0, 16), (16, 32)), 4),
        (TWO_SOCKETS, {"tp": 4, **TWO_HOSTS}, spans((0, 16), (16, 32)), 8),
        (FOUR_NODES, {"tp": 2}, spans((0, 8), (8, 16)), 8),
        (TWO_SOCKETS, {"tp": 2, "quota": 6}, spans((0, 16), (16, 32)), 3),
        (TWO_SOCKETS, {"tp": 2, "threads": 32}, spans((0, 16), (16, 32)), 16),
        (TWO_SOCKETS, {"tp": 2, "mask": range(12, 20)}, spans((12, 16), (16, 20)), 2),
        (FOUR_NODES, {"tp": 2, "mask": range(4, 12)}, spans((4, 8), (8, 12)), 4),
    ],
)
def test_each_rank_keeps_to_its_nodes(place, machine, settings, cpus, threads):
    assert place(machine, **settings)[:2] == (cpus, threads)


@pytest.mark.parametrize(
    ("settings", "cpus", "threads"),
    [
        ({"tp": 2, "mask": range(16)}, spans((0, 16)) * 2, 4),  # The mask has one node.
        ({"tp": 2, "mask": range(18)}, spans((0, 18)) * 2, 4),  # The second node would have one core.
        ({"tp": 3, "threads": 30}, spans((0, 32)) * 3, 10),  # Two ranks would have 20 threads on 16 CPUs.
        ({"tp": 3, "mask": [15, 16]}, spans((15, 17)) * 3, 1),
    ],
)
def test_ranks_stay_unbound_where_nodes_would_gain_nothing_or_leave_cores_idle(place, settings, cpus, threads):
    assert place(TWO_SOCKETS, **settings) == (cpus, threads, "")


def test_one_rank_takes_all_the_nodes_and_suggests_more_ranks(place):
    cpus, threads, logged = place(FOUR_NODES)
    assert (cpus, threads) == (spans((0, 16)), 16) and "4 NUMA nodes; with --tp 4" in logged


RK3588 = cores(4, capacity=414) + cores(4, capacity=1024)
METEOR_LAKE = cores(6, threads=2) + cores(8) + cores(2, l3=False)


@pytest.mark.parametrize(
    ("machine", "settings", "cpus", "threads"),
    [
        (cores(8, threads=2) + cores(16), {}, (0, 32), 24),  # Raptor Lake.
        (METEOR_LAKE, {}, (0, 20), 14),
        (METEOR_LAKE, {"mask": [20, 21]}, (20, 22), 2),
        (RK3588, {}, (4, 8), 4),
        (RK3588, {"threads": 2}, (4, 8), 2),
        (RK3588, {"threads": 6}, (0, 8), 6),
        (RK3588, {"mask": range(4)}, (0, 4), 4),
        (cores(3, capacity=280) + cores(4, capacity=850) + cores(1, capacity=1024), {}, (3, 8), 5),
        (cores(4, l3=False), {}, (0, 4), 4),
    ],
)
def test_only_the_slowest_cores_are_left_out_unless_they_are_asked_for(place, machine, settings, cpus, threads):
    assert place(machine, **settings)[:2] == (spans(cpus), threads)


@pytest.mark.parametrize(
    ("levels", "threads"), [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 4, "Performance": 8}, 12), ({}, 12)]
)
def test_a_mac_leaves_out_its_efficiency_cores(tmp_path, monkeypatch, levels, threads):
    lines = ["hw.ncpu: 12"]
    for number, (name, count) in enumerate(levels.items()):
        lines += [f"hw.perflevel{number}.physicalcpu: {count}", f"hw.perflevel{number}.name: {name}"]
    (sysctl := tmp_path / "usr/sbin/sysctl").parent.mkdir(parents=True)
    sysctl.write_text("\n".join(["#!/bin/sh", *(f"echo {line}" for line in lines)]))
    sysctl.chmod(0o755)
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert place_rank(EngineConfig(), 0).threads == threads


@pytest.mark.slow
@pytest.mark.skipif(len(host.allowed_cpus()) < 2, reason="needs an affinity mask with two CPUs")
def test_every_thread_of_a_real_worker_keeps_to_its_node(tiny, tmp_path):
    numbers = sorted(os.sched_getaffinity(0))[:2]
    write_sysfs(tmp_path, cores(1) + cores(1, node=1), numbers)
    (tmp_path / "sitecustomize.py").write_text(f"from vsgl.runtime import host\nhost.ROOT /= {str(tmp_path)!r}\n")
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    taskset = ("taskset", "-c", ",".join(map(str, numbers)))
    with Launched(tiny, "--tp", 2, prefix=taskset, env=os.environ | {"PYTHONPATH": search_path}) as server:
        assert server.ready().complete(prompt="hello")[0] == 200
        for process in server.client.get_health().processes:
            masks = {frozenset(os.sched_getaffinity(thread.id)) for thread in psutil.Process(process.pid).threads()}
            assert masks == {frozenset([numbers[process.rank]] if process.role == "worker" else numbers)}
        assert f"rank 1 keeps to the CPUs {numbers[1]}, on NUMA node 1" in server.log
