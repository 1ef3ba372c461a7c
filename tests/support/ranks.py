"""Ranks on threads, which share nothing but what processes would."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vsgl.worker_proc.shared_memory import SharedMemoryGroup


def on_every_rank(size, work):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: work(SharedMemoryGroup(rank, size, Path(folder))), range(size)))
