"""The draft model: a small model that guesses a request's next tokens, for the served model to verify.

It runs on rank 0 alone. Its KV pool has as many pages as the served model's, and a page number stands for the same
tokens in both. So the scheduler's block tables and its radix cache serve the two alike.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import KVCache, StatePool
from vsgl.kernels.windowed_cache import WindowedCache
from vsgl.protocol.messages import PAGE_SIZE, Progress, Row, Step
from vsgl.qwen3.model import Decoder
from vsgl.worker_proc.drafter import Tasks, draft_logits, generate_task, named_pools
from vsgl.worker_proc.hidden import HiddenStates
from vsgl.worker_proc.sampler import Floats


@dataclass(frozen=True)
class ModelDrafter:
    """A `Drafter`."""

    model: Decoder
    cache: KVCache | WindowedCache
    vocab_size: int  # Two models with one tokenizer may still pad their vocabularies to different sizes.
    served_vocab_size: int
    states: StatePool | None = None  # A hybrid draft model has slots of its own.

    @property
    def pools(self) -> dict[str, KVCache | StatePool | None]:
        return named_pools("drafter", self.cache, self.states)

    def follow(self, hidden: HiddenStates, progress: Mapping[int, Progress], tasks: Tasks) -> None:
        """It needs only the tokens, which come in its own rows."""

    def forget(self, request_id: int) -> None:
        """The scheduler keeps track of all that it has."""

    def propose(self, step: Step, tasks: Tasks) -> dict[int, list[int]]:
        """Run a step's `draft_rows`. Each row that samples then decodes, until its verify row has all its drafts."""
        verify_rows = {row.id: row for row in step.rows}
        drafts: dict[int, list[int]] = {row.id: [] for row in step.draft_rows if row.sample}
        rows = step.draft_rows
        while rows:
            next_rows = []
            for row, logits in self._run(rows):
                own = drafts[row.id]
                own.append(generate_task(tasks, row).guess_token(logits, ahead=len(own)))
                verify = verify_rows[row.id]
                if 1 + len(own) < len(verify.tokens):
                    position = verify.start + len(own)
                    pages = verify.pages[: math.ceil((position + 1) / PAGE_SIZE)]
                    next_rows.append(replace(row, kind="decode", start=position, tokens=own[-1:], pages=pages))
            rows = next_rows
        return drafts

    def _run(self, rows: list[Row]) -> list[tuple[Row, Floats]]:
        """One forward pass. Returns the rows that sample, each with the logits after its last token."""
        batch = Batch.of(rows, outputs=[end - 1 for end in accumulate(len(row.tokens) for row in rows)])
        batch = replace(batch, tokens=batch.tokens.clip(max=self.vocab_size - 1))
        hidden = self.model.forward(batch, self.cache, self.states)  # [rows, hidden]
        sampling = {index: row for index, row in enumerate(rows) if row.sample}
        if not sampling:
            return []
        logits = draft_logits(self.model.logits(hidden[list(sampling)]), self.served_vocab_size)
        return list(zip(sampling.values(), logits, strict=True))
