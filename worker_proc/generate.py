"""An autoregressive request on a worker: the logprobs of its prompt, and each next token.

The logits go through the bias, the penalties, `min_tokens`, the thinking budget and the grammar here, and then to
`sampler`.

A verify row has logits after its last real token and after each draft. Each gives a token just as a decode row would,
for as long as those tokens equal the drafts.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vsgl.kernels.batch import Indices, indices
from vsgl.protocol.errors import EngineError
from vsgl.protocol.messages import Generation, Progress, Row, Submit
from vsgl.worker_proc.grammar import DRAFT_MASK_SECONDS, MASK_SECONDS, Grammars
from vsgl.worker_proc.sampler import LOGIT_LIMIT, SUPPRESSION_BIAS, Floats, sample_token, token_logprobs
from vsgl.worker_proc.thinking import Thought


class LogitAdjustment(NamedTuple):
    """A change to some of a row's logits. It is plain data, so that the GPU's sampler can apply it too."""

    stage: int  # Adjustments are made in this order. On a GPU, each stage is made for all rows at once.
    ids: Indices
    penalty: float = 1.0  # This divides a positive logit, and multiplies a negative one.
    bias: float | NDArray[np.float64] = 0.0


class GenerateTask:
    def __init__(self, submit: Submit, grammars: Grammars | None = None) -> None:
        assert isinstance(submit.task, Generation)
        self.submit = submit
        self.spec = submit.task
        self.sampling = submit.sampling
        self.output = list(submit.output)
        self.output_counts = Counter(submit.output)  # For the frequency and presence penalties.
        self.seen = {*submit.prompt, *submit.output} if self.sampling.repetition_penalty != 1 else set()
        self.matcher = grammars.follow(self.spec.grammar, submit.output) if grammars and self.spec.grammar else None
        self.thought = None
        if grammars and grammars.vocabulary and self.spec.thinking_budget:
            self.thought = Thought(self.spec.thinking_budget, grammars.vocabulary.decode_bytes)
            for token in submit.output:
                self.thought.append(token)

    def logit_positions(self, row: Row) -> list[int]:
        end = row.end
        positions: list[int] = []
        if self.spec.prompt_logprobs is not None:
            # The logits at a position give the logprob of the token after it.
            first = max(row.start, self.submit.prompt_logprobs_done)
            positions += range(first, min(end, len(self.submit.prompt) - 1))
        if row.sample:
            positions += range(row.start, end) if row.kind == "verify" else [end - 1]
        return positions

    def sample(self, row: Row, logits: Iterator[tuple[int, Floats]]) -> Progress:
        progress = Progress(row.id)
        prompt = self.submit.prompt
        for position, values in logits:
            if position + 1 < len(prompt):
                entry = token_logprobs(values, prompt[position + 1], self.spec.prompt_logprobs or 0)
                progress.prompt_logprobs.append(entry)
            elif self.matcher and self.matcher.is_late(MASK_SECONDS):
                return replace(progress, deferred=True)
            else:
                self._add_token(progress, values)
                if row.kind == "verify":
                    self._verify(progress, row.tokens[1:], logits)
                break
        return progress

    def _add_token(self, progress: Progress, logits: Floats) -> None:
        if self.spec.logprobs is None:
            progress.tokens.append(self.next_token(logits))
        else:
            token = self.next_token(logits.copy())  # Logprobs are those of the logits before any adjustment.
            progress.tokens.append(token)
            progress.logprobs.append(token_logprobs(logits, token, self.spec.logprobs))

    def _verify(self, progress: Progress, drafts: list[int], logits: Iterator[tuple[int, Floats]]) -> None:
        """The logits after a draft are the request's own only if the token that was chosen there equals the draft."""
        # The tokens before an error must reach the client. The next step meets the same error, and reports it.
        with suppress(EngineError):
            for draft in drafts:
                is_accepted = progress.tokens[-1] == draft and draft not in self.sampling.stop_ids
                if not is_accepted or (self.matcher and self.matcher.is_late(DRAFT_MASK_SECONDS)):
                    return
                _, values = next(logits)
                self._add_token(progress, values)

    def next_token(self, logits: Floats) -> int:
        """Choose a token and append it to the output. This changes `logits` in place."""
        logits = self._adjusted(logits)
        if self.matcher:
            allowed = self.matcher.mask.result()
            logits = np.where(allowed[: len(logits)], logits, -np.inf)
        token, _ = sample_token(logits, self.sampling, len(self.output))
        self.append(token)
        return token

    def guess_token(self, logits: Floats, ahead: int) -> int:
        """Draw from a draft model's logits, with the random number that will choose the token `ahead` of the next.

        Where the two models nearly agree, the same number then gives the same token.
        """
        token, _ = sample_token(self._adjusted(logits), self.sampling, len(self.output) + ahead)
        return token

    def _adjusted(self, logits: Floats) -> Floats:
        for _, ids, penalty, bias in self.adjustments():
            old = logits[ids].astype(np.float64)
            penalized = np.where(old > 0, old / penalty, old * penalty)
            logits[ids] = penalized.clip(-LOGIT_LIMIT, LOGIT_LIMIT) + bias
        return logits[: self.sampling.tokenizer_size]

    def append(self, token: int) -> None:
        self.output.append(token)
        self.output_counts[token] += 1
        self.seen.add(token)
        if self.matcher:
            self.matcher.advance([token])
        if self.thought:
            self.thought.append(token)

    def adjustments(self) -> Iterator[LogitAdjustment]:
        sampling = self.sampling
        if bias := sampling.logit_bias:
            yield LogitAdjustment(0, indices(bias), bias=np.fromiter(bias.values(), np.float64))
        if sampling.repetition_penalty != 1 and sampling.repeat_last_n:
            penalty = min(max(sampling.repetition_penalty, 1 / LOGIT_LIMIT), LOGIT_LIMIT)
            yield LogitAdjustment(1, indices(self._repeated_tokens()), penalty=penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self.output_counts.values(), np.float64)
            penalties = -counts * sampling.frequency_penalty - sampling.presence_penalty
            yield LogitAdjustment(2, indices(self.output_counts), bias=penalties)
        if len(self.output) < sampling.min_tokens:
            yield LogitAdjustment(3, indices(sampling.stop_ids), bias=SUPPRESSION_BIAS)
        if self.thought and (forced := self.thought.forced_token) is not None:
            yield LogitAdjustment(4, indices([forced]), bias=-SUPPRESSION_BIAS)

    def _repeated_tokens(self) -> set[int]:
        """The tokens that the repetition penalty applies to."""
        window = self.sampling.repeat_last_n
        if not 0 < window < len(self.submit.prompt) + len(self.output):
            return self.seen
        return set([*self.submit.prompt[-window:], *self.output[-window:]][-window:])
