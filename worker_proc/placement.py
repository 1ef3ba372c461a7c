"""Where a CPU rank runs: on the fast cores, and with several ranks on its own NUMA node.

Linux puts a page on the node of the thread that first writes it. So a rank that is bound before it loads has its
weights and pools on its node too. Each rank works out the whole host's placement, and all come to the same one.
"""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psutil

from vsgl.runtime import host, log
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.host import Cpu, allowed_cpus, count_cores, usable_cpu_cores

# The ranks have equal shards, so the one with the fewest cores sets the pace. If nodes would leave it less than this
# part of an even share, it is better to read another node's memory.
LEAST_SHARE = 0.75


@dataclass(frozen=True)
class Placement:
    cpus: list[list[Cpu]]  # For each of this host's ranks, those that it may run on.
    threads: int  # For each rank.


def choose_placement(allowed: list[Cpu], ranks: int, asked_threads: int | None, usable_cores: int) -> Placement:
    """`asked_threads` is --threads, which is never lowered, and may take slow cores and a core's second thread."""
    fast = [cpu for cpu in allowed if cpu.is_fast]
    cpus = allowed if (asked_threads or 0) > count_cores(fast) else fast
    threads = max(1, (asked_threads or usable_cores) // ranks)
    anywhere = Placement([cpus] * ranks, threads)
    nodes = sorted({cpu.numa_node for cpu in cpus})
    if len(nodes) < 2:
        return anywhere

    shares = [_share(nodes, rank, ranks) for rank in range(ranks)]
    own_cpus = [[cpu for cpu in cpus if cpu.numa_node in share] for share in shares]
    sharers = Counter(shares)
    # --threads may ask for a core's second thread, so it is compared with the logical CPUs.
    count = len if asked_threads else count_cores
    room = min(count(own) // sharers[share] for own, share in zip(own_cpus, shares, strict=True))
    if room < (threads if asked_threads else LEAST_SHARE * threads):
        return anywhere
    return Placement(own_cpus, min(threads, room))


def _share(nodes: list[int], rank: int, ranks: int) -> tuple[int, ...]:
    """A rank has several nodes to itself, or one node that its neighbours may have too."""
    first = rank * len(nodes) // ranks
    end = (rank + 1) * len(nodes) // ranks
    return tuple(nodes[first : max(end, first + 1)])


def place_rank(config: EngineConfig, rank: int) -> EngineConfig:
    """Bind this process. The result has `threads` filled in, since they could no longer be counted from its mask."""
    ranks = config.local_ranks
    allowed = allowed_cpus(host.ROOT)
    placement = choose_placement(allowed, len(ranks), config.threads, usable_cpu_cores(host.ROOT))
    own = placement.cpus[ranks.index(rank)]
    if own != allowed:
        _bind_all_threads({cpu.number for cpu in own})
        log.info(
            "rank %d keeps to the CPUs %s, on NUMA node %s", rank, _listed(own, "number"), _listed(own, "numa_node")
        )
    nodes = len({cpu.numa_node for cpu in own})
    if nodes > 1 and len(ranks) == 1:
        tp = nodes * config.nnodes
        log.info(
            "this host has %d NUMA nodes; with --tp %d, if the model allows it, each reads its own memory", nodes, tp
        )
    return config.model_copy(update={"threads": placement.threads * len(ranks)})


def _bind_all_threads(cpus: set[int]) -> None:
    """A mask belongs to one thread, and new threads inherit it. Libraries have already started some of their own."""
    for thread in psutil.Process().threads():
        with suppress(OSError):  # The thread may have ended, or a sandbox may forbid this. It only costs speed.
            os.sched_setaffinity(thread.id, cpus)


def _listed(cpus: list[Cpu], field: str) -> str:
    return ",".join(map(str, sorted({getattr(cpu, field) for cpu in cpus})))
