"""A free list, for the pages of the KV pool and for the slots of recurrent state."""

from collections.abc import Iterable


class Pool:
    """The free numbers. Used ones are handed out before fresh ones, so that workers touch less memory."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.returned: list[int] = []
        self.fresh = 0  # The ones from this number on have never been used.

    @property
    def free(self) -> int:
        return len(self.returned) + self.total - self.fresh

    def take(self) -> int:
        if self.returned:
            return self.returned.pop()
        assert self.fresh < self.total, "none is free"
        self.fresh += 1
        return self.fresh - 1

    def release(self, numbers: Iterable[int]) -> None:
        self.returned.extend(numbers)
