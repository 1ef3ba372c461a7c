"""What the scheduler knows about one request.

A request is a list of tokens, of which the first `computed` have their KV in its pages. The rest are pending, and make
its next rows. `Request` has what all tasks share. Its subclasses are here, in `denoise.py` and in `pooling.py`.
"""

import math
import sys
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from dataclasses import replace

from vsgl.protocol.images import Encoding, Image
from vsgl.protocol.messages import PAGE_SIZE, Generation, Progress, Row, Submit
from vsgl.protocol.status import RowKind
from vsgl.scheduler_proc.cache.radix_tree import Key, Node


class Request(ABC):
    """One choice's tokens, pages and progress.

    Custom policies read `arrival`, `prompt_tokens`, `max_tokens`, `cached_tokens` and `overtaken`.
    """

    def __init__(self, submit: Submit, arrival: int, root: Node) -> None:
        self.id = submit.id
        self.submit = submit
        self.arrival = arrival
        self.overtaken = 0  # How many later arrivals have started while it waited.
        self.tokens = array("i", submit.prompt) + array("i", submit.output)  # A list would take ten times the memory.
        self.prompt_tokens = len(submit.prompt)
        self.max_tokens = submit.sampling.max_tokens
        self.max_length = self.prompt_tokens + self.max_tokens
        self.prefix = root  # The last node of its cached prefix. The prefix is locked only while the request runs.
        self.matched = root  # How far its KV is cached. With recurrent state, the prefix may have to end earlier.
        self.matched_at = -1  # When that was last looked up, by the tree's clock.
        self.pages: list[int] = []  # Its block table: the prefix's pages, then those that it owns.
        self.computed = 0
        self.lookahead = 0  # A slot's KV also depends on this many tokens after it. An MTP head's does on one.
        self.longest_row = sys.maxsize  # A cache group may have room for only so many tokens in its next row.
        self.stored_tokens = 0  # How far the disk can take it. While this is not 0, a running request is being read.
        self.paused: Row | None = None  # In a layered prefill, its last row, whose tokens have more layers to go.
        self.unencoded: list[Image] = []  # The images in its uncached tokens whose embeddings the workers lack.
        self.encoding: Encoding | None = None  # How far it has come with an image that it has started to encode.

    @property
    def cached_tokens(self) -> int:
        return self.prefix.length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def uncached_tokens(self) -> int:
        """How many tokens it has yet to run. While it waits, its cached prefix counts as done, in memory or on disk."""
        return len(self.tokens) - max(self.computed, self.prefix.length, self.stored_tokens)

    @property
    def logprobs_per_token(self) -> int:
        """How many logprobs each token of its prefill gives."""
        return 0

    def pages_up_to(self, end: int) -> list[int]:
        return self.pages[: math.ceil(end / PAGE_SIZE)]

    def drop_kv(self) -> None:
        """Forget how far its KV reaches, after it has been preempted or has finished."""
        self.pages = []
        self.computed = 0
        self.stored_tokens = 0
        self.paused = None
        self.encoding = None
        self.matched = self.prefix
        self.matched_at = -1

    @property
    @abstractmethod
    def prefilling(self) -> bool:
        """Whether its pending tokens may be split into chunks. After the prefill, its rows cannot be split."""

    @property
    def reserved_tokens(self) -> int:
        """How much of each step's budget it takes after the prefill."""
        return 1

    @property
    def shareable_tokens(self) -> int:
        """How many leading tokens have KV that will not change, and so may go into the radix tree."""
        return min(self.computed, len(self.tokens) - self.lookahead)

    @property
    @abstractmethod
    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the radix tree. Those whose logits are needed have to run."""

    def page_key(self, start: int) -> Key:
        """The radix tree's key for the page that begins at this position. The first's has the salt and adapter."""
        return self.page_inputs(start) if start else (self.submit.salt, self.submit.adapter, *self.page_inputs(start))

    def page_inputs(self, start: int) -> Key:
        """What that page's KV depends on, given the pages before it. All images have the same placeholders."""
        key: Key = tuple(self.tokens[start : start + PAGE_SIZE + self.lookahead])
        for image in self.images_from(start):
            if image.start >= start + PAGE_SIZE:
                break
            key += (image.digest, image.start)
        return key

    def images_from(self, position: int) -> tuple[Image, ...]:
        """Its images that have tokens at this position or later."""
        images = self.submit.images
        return images[bisect_right(images, position, key=lambda image: image.end) :]

    def chunk_size(self, budget: int) -> int:
        """How many tokens to run next, given a budget of tokens. It is never zero."""
        return max(1, min(self.pending, budget, self.submit.max_chunk or budget, self.longest_row))

    @abstractmethod
    def row(self, count: int) -> Row:
        """The row of its next `count` tokens. The cache then assigns its pages."""

    @abstractmethod
    def advance(self, row: Row, progress: Progress) -> Progress:
        """Take in the worker's result for its row. Returns what to tell the tokenizer process."""

    @abstractmethod
    def to_submit(self) -> Submit:
        """What a worker needs to take it up from here."""


class GenerateRequest(Request):
    def __init__(self, submit: Submit, arrival: int, root: Node) -> None:
        super().__init__(submit, arrival, root)
        assert isinstance(submit.task, Generation)
        self.top_prompt_logprobs = submit.task.prompt_logprobs
        self.prompt_logprobs_done = submit.prompt_logprobs_done

    @property
    def prefilling(self) -> bool:
        return self.pending != 1 or bool(self.unencoded)  # With one token pending, the request is decoding.

    @property
    def logprobs_per_token(self) -> int:
        if self.top_prompt_logprobs is None or self.prompt_logprobs_done == self.prompt_tokens - 1:
            return 0
        return self.top_prompt_logprobs + 1

    @property
    def reusable_tokens(self) -> int:
        if self.logprobs_per_token:
            return self.prompt_logprobs_done
        return len(self.tokens) - 1  # The last token has to run, since its logits choose the next one.

    def row(self, count: int) -> Row:
        end = self.computed + count
        sample = end == len(self.tokens) and end < self.max_length  # With `max_tokens` 0, the prompt is only scored.
        kind: RowKind = "decode" if sample and count == 1 else "prefill"
        tokens = self.tokens[self.computed : end].tolist()
        return Row(self.id, kind, self.computed, tokens, pages=[], sample=sample)

    def advance(self, row: Row, progress: Progress) -> Progress:
        self.tokens.extend(progress.tokens)
        # After a row that samples, only the last token is pending. That is a new one, unless the row was deferred.
        self.computed = len(self.tokens) - 1 if row.sample else self.computed + len(row.tokens)
        self.prompt_logprobs_done += len(progress.prompt_logprobs)
        if progress.tokens and progress.tokens[-1] in self.submit.sampling.stop_ids:
            return replace(progress, finish_reason="stop")
        if len(self.tokens) >= self.max_length and (progress.tokens or not self.pending):
            return replace(progress, finish_reason="length")
        return progress

    def to_submit(self) -> Submit:
        output = self.tokens[self.prompt_tokens :].tolist()
        images = tuple(replace(image, pixels=b"") for image in self.submit.images)
        return replace(self.submit, images=images, output=output, prompt_logprobs_done=self.prompt_logprobs_done)
