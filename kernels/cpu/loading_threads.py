"""Packing weights on all the threads.

A job packs a chunk of rows, mostly in kernels that release the GIL. Each thread takes the next job from one iterator,
which opens a weight only when its turn comes. So a layer's many small experts keep every thread busy, with no wait
between two of them, and only as many are mapped at once as there are threads.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain, islice

Job = Callable[[], None]


class LoadingThreads:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)

    def run(self, jobs: Iterator[Job]) -> None:
        """Return when all have run. If a job or the iterator raises, so does this, once no job is running."""
        firsts = list(islice(jobs, self._threads))  # A small matrix wakes no more threads than it has jobs for.
        remaining = chain(firsts, jobs)
        lock = threading.Lock()

        def take() -> Job | None:
            with lock:
                return next(remaining, None)

        def work() -> None:
            while job := take():
                job()

        others = [self._pool.submit(work) for _ in firsts[1:]]
        try:
            work()
        finally:
            wait(others)
        for other in others:
            other.result()
