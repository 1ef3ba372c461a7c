"""An input to embed or to score. It is a prefill and no more, whose last chunk is a `pool` row.

It never decodes, so no token is sampled for it and it gets no drafts. In a decoder it shares pages with any other
request that starts with the same tokens, whatever that one's task. In an encoder each token depends on the whole input,
so that is one row, and its pages are of no use afterwards.
"""

from dataclasses import replace

from vsgl.protocol.messages import LAST_TOKEN, Pooling, Progress, Row, Submit
from vsgl.protocol.status import RowKind
from vsgl.scheduler_proc.cache.radix_tree import Node
from vsgl.scheduler_proc.request import Request


class PoolRequest(Request):
    def __init__(self, submit: Submit, arrival: int, root: Node) -> None:
        super().__init__(submit, arrival, root)
        assert isinstance(submit.task, Pooling)
        self.task = submit.task

    @property
    def prefilling(self) -> bool:
        return True

    @property
    def shareable_tokens(self) -> int:
        return 0 if self.task.full_attention else self.computed

    @property
    def reusable_tokens(self) -> int:
        """The tokens that are pooled have to run, since the cache does not keep their hidden states."""
        return len(self.tokens) - 1 if self.task.modes == LAST_TOKEN else 0

    def chunk_size(self, budget: int) -> int:
        return self.pending if self.task.full_attention else super().chunk_size(budget)

    def row(self, count: int) -> Row:
        end = self.computed + count
        kind: RowKind = "pool" if end == len(self.tokens) else "prefill"
        tokens = self.tokens[self.computed : end].tolist()
        block_length = end if self.task.full_attention else 1
        return Row(self.id, kind, self.computed, tokens, pages=[], sample=False, block_length=block_length)

    def advance(self, row: Row, progress: Progress) -> Progress:
        self.computed += len(row.tokens)
        return progress if self.pending else replace(progress, finish_reason="stop")

    def to_submit(self) -> Submit:
        return self.submit
