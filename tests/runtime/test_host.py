import os

import psutil
import pytest

from vsgl.runtime.host import free_memory, total_memory, usable_cpu_cores


def machine(root, cgroup, files):
    for name, text in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/", {"cpu.max": "100000 100000"}),
        ("0::/outer/inner", {"outer/cpu.max": "50000 100000", "outer/inner/cpu.max": "max 100000"}),
        ("2:cpu,cpuacct:/box", {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}),
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, cgroup, files):
    assert usable_cpu_cores(machine(tmp_path, cgroup, files)) == 1


def test_no_quota_is_no_limit(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
    assert (
        usable_cpu_cores(machine(tmp_path, "1:cpu:/", files))
        == usable_cpu_cores(tmp_path / "no cgroups")
        <= os.cpu_count()
    )


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/box", {"box/memory.max": "1000", "box/memory.stat": "anon 300\nfile 600"}),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 300\ncache 600"}),
    ],
)
def test_free_memory_follows_the_container_and_ignores_cached_files(tmp_path, cgroup, files):
    assert free_memory(machine(tmp_path, cgroup, files)) == 700 and total_memory(tmp_path) == 1000


def test_with_no_affinity_mask_as_on_a_mac_every_physical_core_counts(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert usable_cpu_cores(tmp_path) == psutil.cpu_count(logical=False)


@pytest.mark.parametrize(("cpuset", "cores"), [({0, 4}, 1), ({0, 1, 4, 5}, 2), ({0, 1, 4}, 2), ({0, 1, 6}, 3)])
def test_the_threads_of_one_core_count_once(tmp_path, monkeypatch, cpuset, cores):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpuset, raising=False)
    assert usable_cpu_cores(tmp_path) == len(cpuset)
    for cpu in range(8):
        (topology := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert usable_cpu_cores(tmp_path) == cores
