"""Structured output on the worker: llguidance follows a request's grammar, and says which tokens may come next.

Compiling a grammar can take seconds, and one mask a good part of a second. So each grammar has a thread of its own,
which works while the step runs. A request whose mask is late gets no token in that step, and the others go on.
"""

import time
from concurrent.futures import Executor, Future, wait
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.messages import Grammar
from vsgl.runtime.checkpoint import TOKENIZER, Checkpoint
from vsgl.runtime.host import large_stack_executor

MASK_SECONDS = 0.05  # A step waits for a mask until this long after it was asked for.
DRAFT_MASK_SECONDS = 0.005  # A verify row may wait for a mask after each draft, so those waits are shorter.
GRAMMARS_KEPT = 8

Mask = NDArray[np.bool_]  # For each token id, whether it may come next.


class Grammars:
    """The vocabulary as llguidance indexes it, and the latest grammars. Only the rank that samples has these."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._compile_once = lru_cache(GRAMMARS_KEPT)(self._start_compiling)
        self.vocabulary: LLTokenizer | None = None
        self.problem = ""
        eos_ids = sorted(token for token in checkpoint.eos_ids if 0 <= token < checkpoint.config.vocab_size)
        # If it is told of no EOS, llguidance may take token 0 for it, and that is often an ordinary one such as "!".
        eos = eos_ids or checkpoint.tokenizer_eos_id
        # Indexing holds the GIL for up to a second, so it is done at the start, when it can stall no stream.
        try:
            text = (checkpoint.folder / TOKENIZER).read_text("utf-8")
            self.vocabulary = LLTokenizer(text, eos_token=eos)
        except (OSError, ValueError) as error:  # Requests with no grammar can still be served.
            self.problem = f"llguidance cannot constrain this model's tokenizer: {error}"

    def follow(self, grammar: Grammar, output: list[int]) -> "GrammarMatcher":
        """Start on a choice with this output so far. All the choices with one grammar share its compilation."""
        thread, compiled = self._compile_once(grammar.lark)
        indexed_eos = self.vocabulary.eos_tokens if self.vocabulary else []
        matcher = GrammarMatcher(thread, compiled, indexed_eos, list(grammar.eos_ids) or indexed_eos)
        matcher.advance(output)
        return matcher

    def _start_compiling(self, lark: str) -> tuple[Executor, Future[LLMatcher]]:
        thread = large_stack_executor()  # It ends when nothing refers to it any more.
        return thread, thread.submit(self._compile, lark)

    def _compile(self, lark: str) -> LLMatcher:
        if self.vocabulary is None:
            raise InvalidRequestError(self.problem)
        return LLMatcher(self.vocabulary, lark, log_level=0)


class GrammarMatcher:
    """One choice's place in its grammar."""

    def __init__(
        self, thread: Executor, compiled: Future[LLMatcher], indexed_eos: list[int], eos_ids: list[int]
    ) -> None:
        self.thread = thread
        self.compiled = compiled
        self.indexed_eos = indexed_eos
        self.eos_ids = eos_ids
        self.matcher: LLMatcher | None = None

    def advance(self, tokens: list[int]) -> None:
        """Follow these tokens, and start to compute the mask that comes after them."""
        self.mask = self.thread.submit(self._compute_mask, tokens)
        self.asked_at = time.monotonic()

    def is_late(self, seconds: float) -> bool:
        """Wait for the mask until so long after `advance`. The waits of a step's rows then do not add up."""
        return not wait([self.mask], max(0, self.asked_at + seconds - time.monotonic())).done

    def _compute_mask(self, tokens: list[int]) -> Mask:
        matcher = self.matcher = self.matcher or self.compiled.result().deep_copy()
        for token in tokens:  # This call holds the GIL, so a long output is followed a token at a time.
            matcher.consume_token(token)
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
