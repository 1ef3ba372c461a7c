"""A free list, for the pages of the KV pool and for the slots of recurrent state."""

from collections.abc import Callable, Iterable


class Pool:
    """The free numbers. Used ones are handed out before fresh ones, so that workers touch less memory."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.returned: list[int] = []
        self.fresh = 0  # The ones from this number on have never been used.
        self.on_take: list[Callable[[int], None]] = []  # Each is told of a number that is about to get new contents.

    @property
    def free(self) -> int:
        return len(self.returned) + self.total - self.fresh

    def take(self) -> int:
        if not self.returned:
            assert self.fresh < self.total, "none is free"
            self.returned.append(self.fresh)
            self.fresh += 1
        for notify in self.on_take:
            notify(self.returned[-1])
        return self.returned.pop()

    def release(self, numbers: Iterable[int]) -> None:
        self.returned.extend(numbers)
