"""The threads on which slow requests are prepared, so that tokenizing or compiling a grammar stalls no stream.

Jobs are sorted into lanes by their kind and size, and each lane has threads of its own. So a small job never queues
behind large ones. A thread cannot be killed, so a long job asks between its pieces whether it is still wanted.
"""

import asyncio
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar, copy_context
from typing import Literal, TypeVar

from vsgl.protocol.errors import EngineError, QueueFullError
from vsgl.runtime.host import large_stack_executor

THREADS = 4  # With several in a lane, one request that is slow to prepare does not hold up the next.
LANE_BYTES = (2**13, 2**16, 2**19, 2**22)  # The sizes at which the next lane begins.

# A bulk job has many inputs, and nobody is watching it stream. A job that fetches has images that are not inline.
LaneKind = Literal["text", "bulk", "images", "fetch"]
Result = TypeVar("Result")

_is_abandoned: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=lambda: False)


def stop_if_abandoned() -> None:
    """Raise if this thread's job is for a request that has been aborted or has timed out."""
    if _is_abandoned.get()():
        raise EngineError("the request has ended")


class Jobs:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.count = 0  # How many are running or waiting.
        self.lanes: defaultdict[tuple[LaneKind, int], Executor] = defaultdict(lambda: large_stack_executor(THREADS))

    def lane(self, size: int, kind: LaneKind = "text") -> Executor:
        """`size` is in bytes of the call."""
        return self.lanes[kind, bisect(LANE_BYTES, size)]

    async def run(
        self, lane: Executor, work: Callable[[], Result], is_abandoned: Callable[[], bool] = lambda: False
    ) -> Result:
        def job() -> Result:
            _is_abandoned.set(is_abandoned)
            stop_if_abandoned()
            return work()

        if self.count >= self.capacity:
            raise QueueFullError(f"{self.count} prompts are waiting to be tokenized; try again")
        self.count += 1
        try:
            return await asyncio.wrap_future(lane.submit(copy_context().run, job))
        finally:
            self.count -= 1
