"""Pooling: an input's embedding, or its score, comes from the final hidden states of its tokens.

Those are pooled into one vector, which goes through any dense layers. A decoder that reranks instead answers a question
with "yes" or "no", so its score comes from the logits of those two tokens.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vsgl.kernels.interface import OVERFLOW_ADVICE
from vsgl.protocol.errors import Failure, GenerationError
from vsgl.protocol.messages import LAST_TOKEN, Pooling, PoolingMode, Progress, Row, Submit
from vsgl.qwen3.pooler import Dense
from vsgl.worker_proc.grammar import Grammars
from vsgl.worker_proc.hidden import HiddenStates
from vsgl.worker_proc.sampler import Floats

Doubles = NDArray[np.float64]

WIRE_FLOAT = "<f4"
NOT_FINITE = Failure.of(GenerationError(f"the model's hidden state is not finite (NaN or infinity); {OVERFLOW_ADVICE}"))


class PoolTask:
    def __init__(self, submit: Submit, grammars: Grammars | None = None) -> None:
        """A pooling request never has a grammar."""
        assert isinstance(submit.task, Pooling)
        self.spec = submit.task
        self.sampling = submit.sampling
        self.so_far: dict[PoolingMode, Doubles] = {}  # What each mode has made of the earlier chunks.

    def pooled_positions(self, row: Row) -> range:
        """The positions of the row whose hidden states are needed."""
        if self.spec.modes == LAST_TOKEN:
            return range(row.end - 1 if row.kind == "pool" else row.end, row.end)
        return range(row.start, 1 if self.spec.modes == ("cls",) else row.end)

    def logit_positions(self, row: Row) -> list[int]:
        return [row.end - 1] if row.kind == "pool" and self.spec.labels else []

    def sample(self, row: Row, logits: Iterator[tuple[int, Floats]]) -> Progress:
        """Nothing is drawn here. A score is the softmax of the first label's logit against the second's."""
        for _, values in logits:
            yes, no = values[list(self.spec.labels)].astype(np.float64)
            score = np.exp(yes - np.logaddexp(yes, no))
            return Progress(row.id, pooled=np.array([score], WIRE_FLOAT).tobytes())
        return Progress(row.id)

    def add(self, positions: range, states: Floats) -> None:
        """Sums go token by token, so that their bits do not depend on where the chunks end."""
        for mode in set(self.spec.modes):
            stack: NDArray[Any] = states
            if mode == "weightedmean":
                stack = states * np.arange(positions.start + 1.0, positions.stop + 1)[:, None]
            if mode in self.so_far:
                stack = np.vstack([self.so_far[mode], stack])
            if mode in ("cls", "lasttoken"):
                self.so_far[mode] = stack[0 if mode == "cls" else -1].astype(np.float64)
            else:
                self.so_far[mode] = (np.maximum if mode == "max" else np.add).reduce(stack, axis=0, dtype=np.float64)

    def finish(self, row: Row, dense: Sequence[Dense]) -> Progress:
        tokens = row.end
        divisors = {"mean": tokens, "mean_sqrt_len_tokens": math.sqrt(tokens), "weightedmean": math.comb(tokens + 1, 2)}
        vector = np.concatenate([self.so_far[mode] / divisors.get(mode, 1) for mode in self.spec.modes])
        if not np.isfinite(vector).all():
            return Progress(row.id, error=NOT_FINITE)
        for layer in dense:
            vector = layer(torch.from_numpy(vector)).double().numpy()
        vector = vector[: self.spec.dimensions]
        if self.spec.normalizes:
            vector /= math.hypot(*vector.tolist()) or 1  # Unlike a BLAS routine, this always adds up in the same order.
        return Progress(row.id, pooled=vector.astype(WIRE_FLOAT).tobytes())


@np.errstate(all="ignore")
def pool_rows(
    hidden: HiddenStates, rows: list[Row], tasks: Mapping[int, object], dense: Sequence[Dense]
) -> dict[int, Progress]:
    """Pool the rows' hidden states. Returns the results of the inputs that end in this step."""
    pooled = [(row, task) for row in rows if isinstance(task := tasks[row.id], PoolTask) and not task.spec.labels]
    if not pooled:
        return {}
    positions = {row.id: task.pooled_positions(row) for row, task in pooled}
    states = hidden.at(positions).float().cpu().numpy()  # A GPU is waited for only once.
    for row, task in pooled:
        if own := positions[row.id]:
            task.add(own, states[: len(own)])
            states = states[len(own) :]
    return {row.id: task.finish(row, dense) for row, task in pooled if row.kind == "pool"}
