"""The free pages of the KV pool."""


class PagePool:
    """Hands out returned pages before fresh ones, so that a worker's memory is touched no further than needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.returned: list[int] = []
        self.fresh = 0  # Pages from this number on have never been used.

    @property
    def free(self) -> int:
        return len(self.returned) + self.total - self.fresh

    def take(self) -> int:
        if self.returned:
            return self.returned.pop()
        assert self.fresh < self.total, "no page is free"
        self.fresh += 1
        return self.fresh - 1

    def release(self, *pages: int) -> None:
        self.returned.extend(pages)
