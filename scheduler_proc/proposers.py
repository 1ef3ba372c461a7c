"""Where drafts come from: prompt lookup, and the workers' drafter. A running request has a `Proposer` of each kind.

A proposer also says how likely each draft is to be accepted, from how its recent drafts for that request have fared.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Protocol

from vsgl.protocol.messages import PLACEHOLDER

# Prompt lookup tries n-grams of these lengths. A longer match is likelier to go on, so each has its own acceptance.
LOOKUP_PRIORS = {2: 0.3, 3: 0.45, 4: 0.6, 8: 0.8, 16: 0.9}
NGRAMS = list(LOOKUP_PRIORS)
DRAFTER_PRIOR = 0.75
PRIOR_WEIGHT = 3  # A prior counts for as much as this many drafts.
FADE = 0.99  # With each token of the output, what earlier drafts have shown counts this much less.
DRAFTER_FADE = 0.997  # A drafter's success changes less with the text, and each try costs more.
MOST_TRIED = 100  # Earlier drafts count for at most this many.
MAX_CHANCE = 0.95  # No run of successes makes the next draft certain.


@dataclass(frozen=True)
class Proposal:
    proposer: "Proposer"
    drafts: list[int]
    chances: list[float]  # The chance of each draft, given that those before it are accepted.

    @property
    def needs_drafter(self) -> bool:
        return self.drafts[:1] == [PLACEHOLDER]


class Proposer(Protocol):
    def propose(self, limit: int) -> Proposal:
        """Up to `limit` guesses at the request's next tokens."""

    def record(self, outcomes: list[bool]) -> None:
        """Learn whether each draft of the last proposal was accepted, up to the first that was not."""


class Acceptance:
    """The share of recent drafts that were accepted.

    Old evidence fades, and the estimate goes back to the prior. So a proposer that has failed is tried again later.
    """

    def __init__(self, prior: float, fade: float = FADE) -> None:
        self.prior = prior
        self.fade = fade
        self.accepted = 0.0
        self.tried = 0.0
        self.position = 0  # The request's length when the two counts were last changed.

    def chance(self, position: int) -> float:
        fade = math.pow(self.fade, position - self.position)
        return min(MAX_CHANCE, (self.accepted * fade + self.prior * PRIOR_WEIGHT) / (self.tried * fade + PRIOR_WEIGHT))

    def record(self, position: int, is_accepted: bool) -> None:
        fade = min(math.pow(self.fade, position - self.position), MOST_TRIED / max(1, self.tried))
        self.accepted = self.accepted * fade + is_accepted
        self.tried = self.tried * fade + 1
        self.position = position


class PromptLookup:
    """Finds the request's last few tokens earlier in its prompt or output, and drafts what followed them there."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens  # This is the request's own list, so it grows.
        self.text = ""  # The tokens as one character each, so that `str.rfind` can do the searching.
        self.acceptances = [Acceptance(prior) for prior in LOOKUP_PRIORS.values()]
        self.matched = 0  # The length of the last proposal's n-gram.

    def propose(self, limit: int) -> Proposal:
        self.text += "".join(chr(token % sys.maxunicode) for token in self.tokens[len(self.text) :])
        end = len(self.text) - 1  # A match must end here or earlier, since some token has to follow it.
        self.matched = 0
        for length in NGRAMS:  # The longest match is taken, and of those the latest.
            found = self.text.rfind(self.text[-length:], 0, end)
            if found < 0:
                break
            self.matched = length
            end = found + length
        count = limit if self.matched else 0
        # A match close to the end means that the text is repeating itself, so the drafts repeat too.
        drafts = list(islice(cycle(self.tokens[end : end + count]), count))
        return Proposal(self, drafts, [self._acceptance(index).chance(len(self.tokens)) for index in range(count)])

    def record(self, outcomes: list[bool]) -> None:
        for index, is_accepted in enumerate(outcomes):
            self._acceptance(index).record(len(self.tokens), is_accepted)

    def _acceptance(self, index: int) -> Acceptance:
        """Each draft that is accepted makes the match one token longer."""
        return self.acceptances[bisect_right(NGRAMS, self.matched + index) - 1]


class WorkerDrafts:
    """A draft model or an MTP head runs on the workers. So here its drafts are placeholders, which they fill in."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.acceptance = Acceptance(DRAFTER_PRIOR, DRAFTER_FADE)

    def propose(self, limit: int) -> Proposal:
        return Proposal(self, [PLACEHOLDER] * limit, [self.acceptance.chance(len(self.tokens))] * limit)

    def record(self, outcomes: list[bool]) -> None:
        for is_accepted in outcomes:
            self.acceptance.record(len(self.tokens), is_accepted)
