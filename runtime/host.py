"""What this host gives a process: CPU cores, memory, a private folder for sockets, and a thread with a large stack.

In a container, a process may use fewer cores and less memory than the host has.
"""

import math
import os
import re
import stat
import subprocess
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from glob import glob
from pathlib import Path

import psutil

from vsgl.protocol.errors import EngineError

ROOT = Path("/")
TMP = Path("/tmp")
LARGE_STACK_BYTES = 256 * 2**20  # The largest grammar needs a fraction of this, and only the used part takes memory.
# Threads steal work, so a slower core only takes fewer tasks. But a stage waits for its last task, and a core with less
# than this share of the fastest one's speed is taken to delay that by more than it helps.
SLOW_CAPACITY = 0.5


@dataclass(frozen=True)
class Cpu:
    """A logical CPU, of which a core may have several."""

    number: int
    core: str
    numa_node: int
    is_fast: bool


def allowed_cpus(root: Path = ROOT) -> list[Cpu]:
    """The CPUs of the affinity mask. There are none on a system that has no such mask, as on a Mac.

    A core is slow if Linux rates it at under `SLOW_CAPACITY` of the fastest, as it does ARM's little cores. So is one
    that lacks the L3 cache of the others, which is the only sign of Intel's low-power E-cores on many kernels.
    """
    numbers = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    folders = {number: root / f"sys/devices/system/cpu/cpu{number}" for number in numbers}
    with_l3 = [number for number in numbers if os.path.exists(folders[number] / "cache/index3")] or numbers
    capacities = {number: int("".join(_words(folders[number] / "cpu_capacity")) or 1) for number in with_l3}
    least_capacity = SLOW_CAPACITY * max(capacities.values(), default=0)
    return [
        Cpu(
            number,
            # Where the system does not list the threads of a core, each CPU is a core.
            core="".join(_words(folder / "topology/thread_siblings_list")) or str(number),
            numa_node=next((int(name.removeprefix("node")) for name in glob("node[0-9]*", root_dir=folder)), 0),
            is_fast=capacities.get(number, 0) >= least_capacity,
        )
        for number, folder in folders.items()
    ]


def count_cores(cpus: Iterable[Cpu]) -> int:
    return len({cpu.core for cpu in cpus})


def usable_cpu_cores(root: Path = ROOT) -> int:
    """The fast physical cores that the affinity mask and the CPU quota allow. A second thread adds no arithmetic."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    fast_cores = count_cores(cpu for cpu in allowed_cpus(root) if cpu.is_fast) or cores - _apple_efficiency_cores(root)
    limits = [cores, fast_cores]
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def free_memory(root: Path = ROOT) -> int:
    """The bytes that can still be allocated. Cached files count as free, since the system gives them up."""
    limits = [psutil.virtual_memory().available]
    for group, limit in _memory_limits(root):
        words = _words(group / "memory.stat")
        bytes_by_kind = dict(zip(words[::2], words[1::2], strict=True))
        used = sum(int(bytes_by_kind.get(kind, 0)) for kind in ("anon", "shmem", "total_rss"))
        limits.append(max(0, limit - used))
    return min(limits)


def total_memory(root: Path = ROOT) -> int:
    """The bytes that would be free if nothing else ran."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits(root))])


def user_folder() -> Path:
    """A folder that only this user can open.

    It ignores TMPDIR: clients must find it whatever their environment, and a socket's path is at most 103 bytes.
    """
    return private_folder(TMP / f"vsgl-{os.getuid()}")


def kv_cache_folder(kv_cache_dir: str) -> Path:
    """The disk cache has a folder of its own, so that it never removes other files, nor reads another user's."""
    Path(kv_cache_dir).mkdir(mode=0o700, parents=True, exist_ok=True)
    return private_folder(Path(kv_cache_dir, f"vsgl-kv-{os.getuid()}"))


def private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise EngineError(f"{folder} must be a folder that only you can open; remove it and try again")
    return folder


def port_endpoint(port: int) -> str:
    """The ZMQ endpoint of the server that has this HTTP port."""
    return f"ipc://{user_folder()}/{port}.sock"


def large_stack_executor(threads: int = 1) -> ThreadPoolExecutor:
    """Threads for llguidance. It recurses through a schema, and a chain of `$ref` can overflow a usual stack."""
    usual_size = threading.stack_size(LARGE_STACK_BYTES)
    executor = ThreadPoolExecutor(threads)
    # These jobs wait for each other, so each starts a thread while the large size is in force.
    all_started = threading.Barrier(threads)
    wait([executor.submit(all_started.wait) for _ in range(threads)])
    threading.stack_size(usual_size)
    return executor


def _apple_efficiency_cores(root: Path) -> int:
    """macOS lists its kinds of core as performance levels, from the fastest down. An Intel Mac has one level."""
    try:
        listing = subprocess.run([root / "usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
    except OSError:
        return 0
    values = dict(re.findall(r"^hw\.(\S+): (.*)", listing, re.MULTILINE))
    levels = [key.removesuffix(".name") for key, value in values.items() if value == "Efficiency"]
    return sum(int(values[f"{level}.physicalcpu"]) for level in levels if level != "perflevel0")


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            yield group, int(limit[0])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and of those above them, in cgroups version 1 or 2."""
    for line in _words(root / "proc/self/cgroup", "\n"):
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return path.read_text().strip().split(separator)
    except OSError:
        return []
