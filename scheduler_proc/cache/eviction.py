"""Which cached entry goes first: the one whose worth is least.

Plain LRU would let a flood of short requests push out a prompt that took minutes to read. So an entry's worth is the
work that it saves, divided by its age since it was last used. This is hyperbolic caching. An entry that saves a hundred
times the work stays a hundred times as long, and among equals it is LRU.

Size plays no part, since all the entries of a pool take the same memory. Age is counted in the pool's own turnover, and
not in seconds, so nothing ages while the engine is idle.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


def worth(saved_work: float, age: int) -> float:
    return saved_work / (1 + age)


class EvictionQueue(Generic[Entry]):
    """Finds the entry of least worth among very many, without looking at each.

    Worth changes with time, so no one order lasts. But among entries that save about the same work, the oldest is worth
    least. So there is a heap by age for each power of two of work, and only their first entries are compared.
    """

    def __init__(self, saved_work: Callable[[Entry], float]) -> None:
        self.saved_work = saved_work
        self.heaps: defaultdict[int, list[tuple[int, int, Entry]]] = defaultdict(list)
        self.tickets: dict[Entry, int] = {}  # An item of a heap counts only while its entry has that item's ticket.
        self.next_ticket = itertools.count()
        self.stale = 0

    def add(self, entry: Entry, used_at: int) -> None:
        self.tickets[entry] = next(self.next_ticket)
        heapq.heappush(self.heaps[int(self.saved_work(entry)).bit_length()], (used_at, self.tickets[entry], entry))

    def discard(self, entry: Entry) -> None:
        self.stale += self.tickets.pop(entry, None) is not None
        if self.stale > 2 * len(self.tickets):
            for heap in self.heaps.values():
                heap[:] = sorted(item for item in heap if self._counts(item))
            self.stale = 0

    def pop(self, now: int) -> Entry:
        for heap in self.heaps.values():
            while heap and not self._counts(heap[0]):
                heapq.heappop(heap)
                self.stale -= 1
        heaps = filter(None, self.heaps.values())
        _, _, entry = heapq.heappop(min(heaps, key=lambda heap: worth(self.saved_work(heap[0][2]), now - heap[0][0])))
        del self.tickets[entry]
        return entry

    def _counts(self, item: tuple[int, int, Entry]) -> bool:
        _, ticket, entry = item
        return self.tickets.get(entry) == ticket
