"""An autoregressive request on a worker: scoring its prompt, and choosing each next token."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from vsgl.protocol.messages import Progress, Row, Submit
from vsgl.worker_proc.constraint import Constraint
from vsgl.worker_proc.sampler import HUGE, Floats, draw, score


class Continuer:
    """All its state follows from its `Submit`."""

    def __init__(self, submit: Submit, checkpoint: Path = Path()) -> None:
        self.submit, self.sampling, self.checkpoint = submit, submit.sampling, checkpoint
        self.output = list(submit.output)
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
        self._adjust(logits)
        logits = logits[: self.sampling.vocab_size]
        if self.constraint:
            logits = np.where(self.constraint.allowed(self.output)[: len(logits)], logits, -np.inf)
        token, _ = draw(logits, self.sampling, len(self.output))
        self.output.append(token)
        self.counts[token] += 1
        self.seen.add(token)
        return token

    def _adjust(self, logits: Floats) -> None:
        sampling = self.sampling
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if sampling.repetition_penalty != 1:
            ids, penalty = np.fromiter(self.seen, np.int64), np.clip(sampling.repetition_penalty, 1 / HUGE, HUGE)
            seen = logits[ids].astype(np.float64)
            logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-HUGE, HUGE)
        if sampling.frequency_penalty or sampling.presence_penalty:
            ids, counts = np.fromiter(self.counts, np.int64), np.fromiter(self.counts.values(), np.float32)
            logits[ids] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        if len(self.output) < sampling.min_tokens:
            logits[sampling.stop_ids] = -2 * HUGE
