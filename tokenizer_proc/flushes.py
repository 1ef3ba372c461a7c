"""Flushes of the radix cache: those that clients wait for, and those that low memory calls for."""

from collections import deque

from vsgl.protocol.calls import Done
from vsgl.protocol.messages import Flush, Load, TokenBatch
from vsgl.tokenizer_proc.links import Caller, Links


class Flushes:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.callers: deque[Caller | None] = deque()  # Who asked for each one that is under way.
        self.load_after: Load | None = None  # What the last one left, if nothing has changed since.

    def ask(self, caller: Caller | None) -> None:
        self.callers.append(caller)
        self.links.to_scheduler(Flush())

    def relieve_memory(self) -> None:
        if not (self.callers or self.load_after):
            self.ask(None)

    def on_tokens(self, batch: TokenBatch) -> None:
        self._answer(batch.flushes)
        self.load_after = batch.load if batch.flushes or batch.load == self.load_after else None

    def on_new_core(self) -> None:
        """The cache went with the old one."""
        self._answer(len(self.callers))

    def _answer(self, count: int) -> None:
        for _ in range(min(count, len(self.callers))):
            if caller := self.callers.popleft():
                self.links.reply(caller, Done())
