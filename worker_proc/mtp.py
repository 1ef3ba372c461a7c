"""Drafts from the served model's own head for multi-token prediction (MTP).

The head's slot t is made from the model's final hidden state at t, and token t + 1. So after each pass, once the next
tokens are known, `follow` stores the head's K and V for all of them. Those lie in the model's own pages, as one more
layer, and so the radix cache and the disk cache keep them too. The scheduler adds a page's next token to its key.

To draft, the whole head runs for a request's last slot. Each further draft takes the head's own output for the hidden
state, and the draft before it for the token. The next `follow` overwrites those slots.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Attend, KVCache, StatePool, Values
from vsgl.kernels.windowed_cache import WindowedCache
from vsgl.protocol.messages import PLACEHOLDER, Progress, Row, Step
from vsgl.qwen3.loader.mtp import SHORT_VOCABULARY
from vsgl.qwen3.model import Decoder, ImageInputs, MtpHead
from vsgl.qwen3.sharding import ProcessGroup, from_first_rank
from vsgl.worker_proc.drafter import Tasks, draft_logits, generate_task
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.hidden import HiddenStates
from vsgl.worker_proc.images import Images

# Some languages' tokens lie late in the vocabulary. Drafts use all of the LM head for a request that has more than so
# many tokens from beyond the short one, among this many of its last.
MOST_RARE_TOKENS = 10
RECENT_TOKENS = 64


@dataclass
class Followed:
    """What is kept of a request between two steps."""

    hidden: Tensor  # The model's final hidden state at its last slot.
    are_rare: deque[bool] = field(default_factory=lambda: deque(maxlen=RECENT_TOKENS))


@dataclass
class MtpDrafter:
    """A `Drafter`. The head is split like any layer, so every rank has one, and all make the same calls."""

    model: Decoder
    head: MtpHead
    cache: KVCache | WindowedCache
    vocab_size: int
    group: ProcessGroup
    images: Images | None = None
    followed: dict[int, Followed] = field(default_factory=dict)  # By request id.

    @property
    def pools(self) -> dict[str, KVCache | StatePool | None]:
        return {}

    def forget(self, request_id: int) -> None:
        self.followed.pop(request_id, None)

    def follow(self, hidden: HiddenStates, progress: Mapping[int, Progress], tasks: Tasks) -> None:
        padded = []
        for row in hidden.rows:
            known = _next_tokens(row, progress[row.id], generate_task(tasks, row))
            padded += known + [PLACEHOLDER] * (len(row.tokens) - len(known))
        padded = self._from_first_rank(padded)
        rows = []
        first = 0
        for row in hidden.rows:
            if tokens := [token for token in padded[first : first + len(row.tokens)] if token != PLACEHOLDER]:
                rows.append(replace(row, tokens=tokens))
                last = hidden.values[first + len(tokens) - 1].clone()
                followed = self.followed.setdefault(row.id, Followed(last))
                followed.hidden = last
                followed.are_rare.extend(token >= SHORT_VOCABULARY for token in tokens[-RECENT_TOKENS:])
            first += len(row.tokens)
        if not rows:
            return
        # A kernel that stores K and V also attends. One token that sees one slot makes that cost nothing.
        batch = Batch.of(rows, outputs=[0])
        batch = replace(batch, visible=np.ones_like(batch.visible))
        kernels = self.model.kernels
        outputs = None if batch.outputs_all else kernels.native(torch.from_numpy(batch.outputs))
        states = hidden.at({row.id: range(row.start, row.end) for row in rows})
        kernels.run(self.head.store, *self._inputs(batch, states), outputs)

    def propose(self, step: Step, tasks: Tasks) -> dict[int, list[int]]:
        verifying = [row for row in step.rows if PLACEHOLDER in row.tokens]
        # A request whose prompt was cached up to its last token has not run yet, so its first drafts are blind.
        drafts = {row.id: row.tokens[:1] * row.drafts for row in verifying}
        rows = [
            replace(row, start=row.start - 1, tokens=row.tokens[:1]) for row in verifying if row.id in self.followed
        ]
        hidden = [self.followed[row.id].hidden for row in rows]
        depth = 0
        while rows:
            # The first pass stores the same K and V again that `follow` did, so its page may be a shared one.
            inputs = self._inputs(Batch.of(rows), torch.stack(hidden))
            outputs = self.model.kernels.run(self.head.__call__, *inputs)
            for row, token in zip(rows, self._guess(rows, outputs, tasks, depth), strict=True):
                drafts[row.id][depth] = token
            depth += 1
            going_on = [index for index, row in enumerate(rows) if depth < len(drafts[row.id])]
            hidden = [outputs[index] for index in going_on]
            rows = [rows[index] for index in going_on]
            rows = [replace(row, start=row.start + 1, tokens=[drafts[row.id][depth - 1]]) for row in rows]
        return drafts

    def _inputs(self, batch: Batch, hidden: Tensor) -> tuple[Values, Values, Values, Attend]:
        """The head sees an image's placeholders, and not its embeddings. That can only cost some drafts."""
        positions = ImageInputs(self.images.positions(batch.rows), []) if self.images else None
        embedding, rotation = self.model.embed(batch, images=positions)
        return embedding, self.model.kernels.native(hidden), rotation, self.cache.plan(batch)

    def _guess(self, rows: Sequence[Row], outputs: Tensor, tasks: Tasks, depth: int) -> list[int]:
        has_rare = any(sum(self.followed[row.id].are_rare) > MOST_RARE_TOKENS for row in rows)
        logits = (self.model.lm_head if has_rare else self.head.short_head or self.model.lm_head)(outputs)
        if self.group.rank:
            return self._from_first_rank([PLACEHOLDER] * len(rows))
        pairs = zip(rows, draft_logits(logits, self.vocab_size), strict=True)
        return self._from_first_rank([generate_task(tasks, row).guess_token(own, ahead=depth) for row, own in pairs])

    def _from_first_rank(self, tokens: list[int]) -> list[int]:
        return from_first_rank(tokens, self.group, self.model.kernels.device)


def _next_tokens(row: Row, progress: Progress, task: GenerateTask) -> list[int]:
    """The token after each of the row's, as far as those are known. None follows a draft that was rejected."""
    if row.kind == "verify":
        return progress.tokens
    if row.sample:
        return row.tokens[1:] + progress.tokens
    prompt = task.submit.prompt
    later = prompt[row.end : row.end + 1] if row.end < len(prompt) else task.submit.output[row.end - len(prompt) :][:1]
    return [*row.tokens[1:], *later]
