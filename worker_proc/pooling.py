"""Last-token pooling: an input's embedding, or its score, comes from the final hidden state of its last token.

In a causal model only that token has seen the whole input. An embedding is the state itself, at length 1. A reranker
answers a question with "yes" or "no", so a score comes from the logits of those two tokens.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from vsgl.kernels.interface import OVERFLOW_ADVICE
from vsgl.protocol.errors import Failure, GenerationError
from vsgl.protocol.messages import Pooling, Progress, Row, Submit
from vsgl.worker_proc.grammar import Grammars
from vsgl.worker_proc.hidden import HiddenStates
from vsgl.worker_proc.sampler import Floats

WIRE_FLOAT = "<f4"
NOT_FINITE = Failure.of(GenerationError(f"the model's hidden state is not finite (NaN or infinity); {OVERFLOW_ADVICE}"))


class PoolTask:
    def __init__(self, submit: Submit, grammars: Grammars | None = None) -> None:
        """A pooling request never has a grammar."""
        assert isinstance(submit.task, Pooling)
        self.spec = submit.task
        self.sampling = submit.sampling

    def logit_positions(self, row: Row) -> list[int]:
        return [row.end - 1] if row.kind == "pool" and self.spec.labels else []

    def sample(self, row: Row, logits: Iterator[tuple[int, Floats]]) -> Progress:
        """Nothing is drawn here. A score is the softmax of the first label's logit against the second's."""
        for _, values in logits:
            yes, no = values[list(self.spec.labels)].astype(np.float64)
            score = np.exp(yes - np.logaddexp(yes, no))
            return Progress(row.id, pooled=np.array([score], WIRE_FLOAT).tobytes())
        return Progress(row.id)


def embed_rows(hidden: HiddenStates, rows: list[Row], tasks: Mapping[int, object]) -> dict[int, Progress]:
    """The embeddings of the inputs that end in this step."""
    wanted = []
    for row in rows:
        task = tasks[row.id]
        if row.kind == "pool" and isinstance(task, PoolTask) and not task.spec.labels:
            wanted.append((row.id, row.end - 1, task.spec.dimensions))
    if not wanted:
        return {}
    positions = {request_id: [position] for request_id, position, _ in wanted}
    states = hidden.at(positions).float().cpu().numpy()  # A GPU is waited for only once.
    return {
        request_id: _normalized(request_id, state[:dimensions])
        for (request_id, _, dimensions), state in zip(wanted, states, strict=True)
    }


def _normalized(request_id: int, state: Floats) -> Progress:
    length = math.hypot(*state.tolist())  # Unlike a BLAS routine, this always adds up in the same order.
    if not math.isfinite(length):
        return Progress(request_id, error=NOT_FINITE)
    vector = state.astype(np.float64) / (length or 1)
    return Progress(request_id, pooled=vector.astype(WIRE_FLOAT).tobytes())
