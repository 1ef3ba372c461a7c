"""An input to embed or to score. It is a prefill and no more, whose last chunk is a `pool` row.

It never decodes, so no token is sampled for it and it gets no drafts. It shares pages with any other request that
starts with the same tokens, whatever that one's task.
"""

from dataclasses import replace

from vsgl.protocol.messages import Progress, Row, Submit
from vsgl.protocol.status import RowKind
from vsgl.scheduler_proc.request import Request


class PoolRequest(Request):
    @property
    def prefilling(self) -> bool:
        return True

    @property
    def reusable_tokens(self) -> int:
        return len(self.tokens) - 1  # The last token has to run, since the cache does not keep its hidden state.

    def row(self, count: int) -> Row:
        end = self.computed + count
        kind: RowKind = "pool" if end == len(self.tokens) else "prefill"
        tokens = self.tokens[self.computed : end].tolist()
        return Row(self.id, kind, self.computed, tokens, pages=[], sample=False)

    def advance(self, row: Row, progress: Progress) -> Progress:
        self.computed += len(row.tokens)
        return progress if self.pending else replace(progress, finish_reason="stop")

    def to_submit(self) -> Submit:
        return self.submit
