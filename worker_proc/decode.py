"""An autoregressive request on a worker: scoring its prompt, and choosing each next token."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vsgl.protocol.messages import Progress, Row, Submit
from vsgl.qwen3.batch import Indices
from vsgl.worker_proc.constraint import Constraint
from vsgl.worker_proc.sampler import HUGE, Floats, draw, score

# (ids, what divides their logits if positive and else multiplies them, what is then added)
Change = tuple[Indices, float, float | NDArray[np.float64]]


class Continuer:
    """All its state follows from its `Submit`."""

    def __init__(self, submit: Submit, checkpoint: Path = Path()) -> None:
        self.submit, self.sampling, self.checkpoint = submit, submit.sampling, checkpoint
        self.output = list(submit.output)
        sampling = submit.sampling
        self.needs_only_tokens = (sampling.logprobs, sampling.prompt_logprobs, sampling.grammar) == (None,) * 3
        self.counts = Counter(submit.output)
        self.seen = {*submit.prompt, *submit.output} if self.sampling.repetition_penalty != 1 else set()

    @cached_property
    def constraint(self) -> Constraint | None:
        """Made when first needed, so only on the rank that samples."""
        return Constraint(self.checkpoint, self.sampling.grammar) if self.sampling.grammar else None

    def positions(self, row: Row) -> list[int]:
        end, scored = row.start + len(row.tokens), range(0)
        if self.sampling.prompt_logprobs is not None:
            scored = range(max(row.start, self.submit.scored), min(end, len(self.submit.prompt) - 1))
        return [*scored, end - 1] if row.sample else [*scored]

    def progress(self, row: Row, logits_at: Iterator[tuple[int, Floats]]) -> Progress:
        progress, prompt, sampling = Progress(row.id), self.submit.prompt, self.sampling
        for position, logits in logits_at:
            if position + 1 < len(prompt):
                progress.prompt_scores.append(score(logits, prompt[position + 1], sampling.prompt_logprobs or 0))
                continue
            progress.tokens.append(self.choose(logits if sampling.logprobs is None else logits.copy()))
            if sampling.logprobs is not None:
                progress.scores.append(score(logits, progress.tokens[-1], sampling.logprobs))
        return progress

    def choose(self, logits: Floats) -> int:
        """Works in place."""
        for ids, penalty, added in filter(None, self.changes()):
            old = logits[ids].astype(np.float64)
            logits[ids] = np.where(old > 0, old / penalty, old * penalty).clip(-HUGE, HUGE) + added
        logits = logits[: self.sampling.vocab_size]
        if self.constraint:
            logits = np.where(self.constraint.allowed(self.output)[: len(logits)], logits, -np.inf)
        return self.take(draw(logits, self.sampling, len(self.output))[0])

    def take(self, token: int) -> int:
        self.output.append(token)
        self.counts[token] += 1
        self.seen.add(token)
        return token

    def changes(self) -> list[Change | None]:
        """What to do to the logits, in order: the bias, the two kinds of penalty, and no stopping yet."""
        sampling = self.sampling
        changes: list[Change | None] = [None] * 4
        if bias := sampling.logit_bias:
            changes[0] = _ids(bias), 1.0, np.fromiter(bias.values(), np.float64)
        if sampling.repetition_penalty != 1:
            changes[1] = _ids(self.seen), min(max(sampling.repetition_penalty, 1 / HUGE), HUGE), 0.0
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self.counts.values(), np.float64)
            changes[2] = _ids(self.counts), 1.0, -counts * sampling.frequency_penalty - sampling.presence_penalty
        if len(self.output) < sampling.min_tokens:
            changes[3] = _ids(sampling.stop_ids), 1.0, -3 * HUGE
        return changes


def _ids(tokens: Iterable[int]) -> Indices:
    return np.fromiter(tokens, np.int64)
