"""Structured output on the worker: llguidance follows a request's grammar, and says which tokens may come next.

Compiling a grammar can take seconds, and one mask a good part of a second. So both are done on other threads, which
work while the step runs. A request whose mask is late gets no token in that step, and the others go on.

llguidance cannot be interrupted within a call. So only a few grammars are compiled at once, and when a request leaves,
all of its calls that have not begun are dropped.
"""

import time
from bisect import bisect
from collections import defaultdict
from concurrent.futures import CancelledError, Executor, Future, wait
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from vsgl.checkpoint.checkpoint import TOKENIZER, Checkpoint
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.messages import Grammar
from vsgl.runtime.host import large_stack_executor
from vsgl.worker_proc.vocabulary import index_vocabulary

MASK_SECONDS = 0.05  # A step waits for a mask until this long after it was asked for.
DRAFT_MASK_SECONDS = 0.005  # A verify row may wait for a mask after each draft, so those waits are shorter.
GRAMMARS_KEPT = 16  # Besides those in use. An agent sends the same grammar in each turn.
# These lengths divide grammars into lanes. Each lane has its own threads, so a short one never waits for a long one.
LANE_CHARACTERS = (4_000, 16_000, 64_000)
LANE_THREADS = 2

Mask = NDArray[np.bool_]  # For each token id, whether it may come next.


@dataclass
class SharedGrammar:
    """What all the choices with one grammar share."""

    lark: str
    compiled: Future[LLMatcher]
    thread: Executor  # It computes their masks. A grammar whose masks are slow then delays no other.
    users: int = 0


class Grammars:
    """The vocabulary as llguidance indexes it, and the latest grammars. Only the rank that samples has these."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._shared: dict[str, SharedGrammar] = {}  # Those not in use are in the order in which they were left.
        self._lanes: dict[int, Executor] = defaultdict(lambda: large_stack_executor(LANE_THREADS))
        self.vocabulary: LLTokenizer | None = None
        self.problem = ""
        eos_ids = sorted(token for token in checkpoint.eos_ids if 0 <= token < checkpoint.spec.vocab_size)
        # If it is told of no EOS, llguidance may take token 0 for it, and that is often an ordinary one such as "!".
        eos = eos_ids or checkpoint.tokenizer_eos_id
        # Indexing holds the GIL for up to half a second, so it is done at the start, when it can stall no stream.
        try:
            self.vocabulary = index_vocabulary(checkpoint.folder / TOKENIZER, eos)
        except (OSError, ValueError) as error:  # Requests with no grammar can still be served.
            self.problem = f"llguidance cannot constrain this model's tokenizer: {error}"

    def follow(self, grammar: Grammar, output: list[int]) -> "GrammarMatcher":
        """Start on a choice with this output so far. All the choices with one grammar share its compilation."""
        shared = self._shared.get(grammar.lark) or self._start_compiling(grammar.lark)
        shared.users += 1
        indexed_eos = self.vocabulary.eos_tokens if self.vocabulary else []
        matcher = GrammarMatcher(shared, indexed_eos, list(grammar.eos_ids) or indexed_eos)
        matcher.advance(output)
        return matcher

    def leave(self, matcher: "GrammarMatcher") -> None:
        """Stop the work for a choice that has ended, and for its grammar too if no other choice uses it."""
        matcher.stop()
        shared = matcher.shared
        shared.users -= 1
        if shared.users:
            return
        del self._shared[shared.lark]
        if shared.compiled.cancel():
            shared.thread.shutdown(wait=False)
        else:  # The compilation is done or cannot be stopped, so its result is kept.
            self._shared[shared.lark] = shared
        unused = [one for one in self._shared.values() if not one.users]
        for oldest in unused[:-GRAMMARS_KEPT]:
            self._shared.pop(oldest.lark).thread.shutdown(wait=False)

    def _start_compiling(self, lark: str) -> SharedGrammar:
        lane = self._lanes[bisect(LANE_CHARACTERS, len(lark))]
        self._shared[lark] = SharedGrammar(lark, lane.submit(self._compile, lark), large_stack_executor())
        return self._shared[lark]

    def _compile(self, lark: str) -> LLMatcher:
        if self.vocabulary is None:
            raise InvalidRequestError(self.problem)
        return LLMatcher(self.vocabulary, lark, log_level=0)


class GrammarMatcher:
    """One choice's place in its grammar."""

    def __init__(self, shared: SharedGrammar, indexed_eos: list[int], eos_ids: list[int]) -> None:
        self.shared = shared
        self.indexed_eos = indexed_eos
        self.eos_ids = eos_ids
        self.matcher: LLMatcher | None = None
        self.is_stopped = False

    def advance(self, tokens: list[int]) -> None:
        """Follow these tokens, and start to compute the mask that comes after them."""
        self.mask = self.shared.thread.submit(self._compute_mask, tokens)
        self.asked_at = time.monotonic()

    def is_late(self, seconds: float) -> bool:
        """Wait for the mask until so long after `advance`. The waits of a step's rows then do not add up."""
        return not wait([self.mask], max(0, self.asked_at + seconds - time.monotonic())).done

    def stop(self) -> None:
        self.is_stopped = True
        self.mask.cancel()

    def _check_wanted(self) -> None:
        if self.is_stopped:
            raise CancelledError

    def _compute_mask(self, tokens: list[int]) -> Mask:
        matcher = self.matcher = self.matcher or self.shared.compiled.result().deep_copy()
        for token in tokens:  # This call holds the GIL, so a long output is followed a token at a time.
            self._check_wanted()
            matcher.consume_token(token)
        self._check_wanted()
        bitmask = matcher.compute_bitmask()
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0].replace("NoExtensionBias", "no token can follow")
            raise InvalidRequestError(f"the constraint cannot be enforced: {reason:.200}; simplify it")
        mask = np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little").view(np.bool_)
        # The request may know of an EOS that the vocabulary was not told of: the one that the tokenizer names.
        is_complete = mask[self.indexed_eos[0]]
        mask[self.indexed_eos] = False
        mask[[token for token in self.eos_ids if token < len(mask)]] = is_complete
        return mask
