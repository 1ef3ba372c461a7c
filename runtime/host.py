"""What this host gives a process: CPU cores, memory, a private folder for sockets, and a thread with a large stack.

In a container, a process may use fewer cores and less memory than the host has.
"""

import math
import os
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from vsgl.protocol.errors import EngineError

ROOT = Path("/")
TMP = Path("/tmp")
LARGE_STACK_BYTES = 256 * 2**20  # The largest grammar needs a fraction of this, and only the used part takes memory.


def usable_cpu_cores(root: Path = ROOT) -> int:
    """The physical cores that the affinity mask and the CPU quota allow. A core's second thread adds no arithmetic."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}))
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def free_memory(root: Path = ROOT) -> int:
    """The bytes that can still be allocated. Cached files count as free, since the system gives them up."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            bytes_by_kind = dict(zip(words[::2], words[1::2], strict=True))
            used = sum(int(bytes_by_kind.get(kind, 0)) for kind in ("anon", "shmem", "total_rss"))
            limits.append(max(0, int(limit[0]) - used))
    return min(limits)


def user_folder() -> Path:
    """A folder that only this user can open.

    It ignores TMPDIR: clients must find it whatever their environment, and a socket's path is at most 103 bytes.
    """
    folder = TMP / f"vsgl-{os.getuid()}"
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


def _core_of(cpu: int, root: Path) -> str:
    """Name a logical CPU's core by the list of its threads. Where the system has no such list, each CPU is a core."""
    return "".join(_words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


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
