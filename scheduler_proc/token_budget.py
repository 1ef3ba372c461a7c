"""Chunked prefill: how many tokens a step may hold, and which prompts get them.

The budget keeps a long prompt from stalling the streams beside it, and from exhausting memory. It follows the measured
time of recent steps, since the same number of tokens can take a millisecond on a GPU and a minute on a laptop.

Time is counted in units of work. One unit is a token at the start of a prompt. A later token is more work, since it
attends to all the tokens before it.

A large model may have time for so few tokens that its GEMMs would be slow. Each expert of an MoE gets only a small part
of them. A step then takes a larger chunk through some of the layers, and the next steps take it through the rest. This
is layered prefill. The steps stay as short as they were, so other requests come and go between them as usual.

An encoder's input cannot be cut into chunks, so a long one is layered too. An image is encoded a few pieces in each
step, before the first chunk that could reach it.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from vsgl.protocol.images import Encoding, Image
from vsgl.protocol.messages import Layering, Row
from vsgl.scheduler_proc.request import Request

MIN_PREFILL = 64  # With less work, a step would spend its time on reading the weights.
STEPS_TO_RELAX = 100  # After this many steps that fit in memory, the limit that a failure set may double.
# A step that is this many times longer than the fastest one is efficient, and a longer one would only stall streams.
# So a small model aims below the target, though never below `MIN_TARGET_SECONDS`.
LONG_STEP_RATIO = 50
MIN_TARGET_SECONDS = 0.08
LOGPROB_SECONDS = 20e-6  # About what one of a prompt's logprobs costs on its way to the client, whatever the model.
OLDEST_SHARE = 0.5  # The oldest prefill can count on this share of each step, so it ends however many others come.
LAYERED_CHUNK = 2  # A layered chunk has this many times the tokens of the smallest efficient one.
# It may grow to this many times, to take the rest of its prompt. A short last chunk would read all the weights again.
LARGEST_LAYERED_CHUNK = 2.5
ROUNDING = 1e-9  # Shares are sums of floats, so a chunk that fits exactly may seem to be this much too large.


def work(start: int, count: int, attention_doubles_at: float) -> float:
    """The work of `count` tokens from position `start` on."""
    return count * (1 + (start + count / 2) / attention_doubles_at)


@dataclass(frozen=True)
class PrefillBudget:
    """What one step has for prefill. A chunk's share of it is measured in tokens or in work, whichever is more."""

    tokens: int
    work: float
    attention_doubles_at: float
    logprob_work: float
    layering: Layering

    def share(self, request: Request, count: int) -> float:
        needed = work(len(request.tokens) - request.uncached_tokens, count, self.attention_doubles_at)
        needed += count * request.logprobs_per_token * self.logprob_work
        return max(count / max(1, self.tokens), needed / self.work)

    def whole_share(self, request: Request) -> float:
        """The share that all of a request's pending tokens would take. Above 1, it is a number of steps."""
        whole = self.share(request, request.uncached_tokens)
        if request.unencoded:
            done = replace(request.encoding, first=0).work if request.encoding else 0
            whole += max(0, sum(image.work for image in request.unencoded) - done) / self.work
        return whole - self._row_share(request, replace(request.paused, first_layer=0)) if request.paused else whole

    def divide(self, prefills: list[Request]) -> dict[Request, Row]:
        """Each prefill's row. The shortest go first, and some may get none. `prefills` has the oldest first."""
        oldest = prefills[0]
        kept = min(OLDEST_SHARE, self.whole_share(oldest))
        left = 1 - kept
        rows: dict[Request, Row] = {}
        for request in sorted(prefills, key=self.whole_share):
            is_oldest = request is oldest
            if is_oldest:
                left += kept
            # The budget may have shrunk to less than one layer, and the shortest prefill must not wait for that.
            must_advance = is_oldest or not rows
            if image := self._next_image(request):
                row = self._encode_row(request, image, left, must_advance)
            elif chunk := request.paused or self._layered_chunk(request, 1 if is_oldest else 1 - OLDEST_SHARE):
                row = self._layered_row(request, chunk, left, must_advance)
            else:
                row = self._plain_row(request, left, must_advance=is_oldest)
            if row:
                rows[request] = row
                left -= self._row_share(request, row)
        return rows

    def _row_share(self, request: Request, row: Row) -> float:
        if row.encoding:
            return row.encoding.work / self.work
        return self.share(request, len(row.tokens)) * row.depth(self.layering.layers)

    def _plain_row(self, request: Request, share: float, must_advance: bool) -> Row | None:
        """As many tokens as fit in this share of the step."""
        tokens = self._tokens_within(request, share)
        return request.row(request.chunk_size(tokens)) if tokens or must_advance else None

    def _next_image(self, request: Request) -> Image | None:
        """The image that a request has to encode before its next chunk."""
        if request.encoding:
            return request.encoding.image
        if request.unencoded and not request.paused:
            image = request.unencoded[0]
            return image if image.start < request.computed + max(1, self.tokens) else None
        return None

    def _encode_row(self, request: Request, image: Image, share: float, must_advance: bool) -> Row | None:
        """As many of an image's next pieces as fit in this share of the step."""
        first = request.encoding.end if request.encoding else 0
        fitting = min(image.pieces, image.pieces * (share + ROUNDING) * self.work / image.work) if share > 0 else 0
        end = min(image.pieces, first + max(int(fitting), must_advance))
        encoding = Encoding(replace(image, pixels=b"") if first else image, first, end)
        return Row(request.id, "encode", image.start, [], [], sample=False, encoding=encoding) if end > first else None

    def _layered_row(self, request: Request, chunk: Row, share: float, must_advance: bool) -> Row | None:
        """As many of a chunk's next layers as fit in this share of the step."""
        last = self.layering.layers - 1  # The last layer costs so little that it goes with the one before it.
        layers = int(last * (share + ROUNDING) / self.share(request, len(chunk.tokens)))
        first = chunk.end_layer or 0
        end = first + max(layers, must_advance)
        return replace(chunk, first_layer=first, end_layer=end if end < last else None) if end > first else None

    def _layered_chunk(self, request: Request, layer_share: float) -> Row | None:
        """A larger chunk, if even a whole step has no time for an efficient one. A layer of it fits in that share."""
        efficient = self.layering.efficient_chunk
        fitting = self._tokens_within(request, 1)
        plain = request.chunk_size(fitting)
        if plain > max(fitting, MIN_PREFILL) and request.uncached_tokens == plain:  # It cannot be cut any shorter.
            return request.row(plain)
        # A prompt's logprobs would all be computed after the last layer, and make that step a long one.
        if plain >= efficient or request.logprobs_per_token:
            return None
        wanted = request.pending if request.pending <= LARGEST_LAYERED_CHUNK * efficient else LAYERED_CHUNK * efficient
        most = self._tokens_within(request, layer_share * (self.layering.layers - 1))
        count = request.chunk_size(min(wanted, most))
        return request.row(count) if count > plain else None

    def _tokens_within(self, request: Request, share: float) -> int:
        counts = range(1, min(request.pending, self.tokens) + 1)
        return bisect_right(counts, share + ROUNDING, key=lambda count: self.share(request, count))


class TokenBudget:
    def __init__(self, ceiling: int, target_seconds: float, attention_doubles_at: float, layering: Layering) -> None:
        self.ceiling = ceiling
        self.floor = min(MIN_PREFILL, ceiling)
        self.target_seconds = target_seconds  # With 0, work is not counted, and the budget is always the ceiling.
        self.attention_doubles_at = attention_doubles_at
        self.layering = layering
        self.step_work = MIN_PREFILL if target_seconds else math.inf
        self.work_per_second = 0.0
        self.fastest_step = math.inf
        self.memory_limit: int | None = None  # It is set once a step has run out of memory.
        self.steps_that_fit = 0

    def for_prefill(self, running: list[Request]) -> PrefillBudget:
        """What is left beside the decode rows and the denoising passes, which cannot be split."""
        lengths = []
        reserved_work = 0.0
        for request in running:
            if not request.prefilling:
                length = request.reserved_tokens
                lengths.append(length)
                reserved_work += work(len(request.tokens) - length, length, self.attention_doubles_at)
        tokens = max(self.ceiling - sum(lengths), self.floor)
        if self.memory_limit is not None:
            tokens = min(tokens, self.memory_limit - sum(lengths))
        # No new request starts while the running denoising passes use up the budget. The longest pass is not counted,
        # so that one large request cannot keep all others out. Decode rows have one token, and count for nothing here.
        if sum(length - 1 for length in sorted(lengths)[:-1]) >= max(min(self.ceiling, self.step_work), self.floor):
            tokens = 0
        prefill_work = max(self.step_work - reserved_work, MIN_PREFILL)
        logprob_work = LOGPROB_SECONDS * self.work_per_second
        return PrefillBudget(tokens, prefill_work, self.attention_doubles_at, logprob_work, self.layering)

    def record(self, rows: list[Row], seconds: float) -> None:
        self.steps_that_fit += 1
        if not (self.target_seconds and rows):
            return
        # A few layers, or a piece of an image, may take less time than reading all the weights.
        if not any(row.is_layered or row.encoding for row in rows):
            self.fastest_step = min(self.fastest_step, seconds)
        layers = self.layering.layers
        done = sum(work(row.start, len(row.tokens), self.attention_doubles_at) * row.depth(layers) for row in rows)
        done += sum(row.encoding.work for row in rows if row.encoding)
        # A small step is bound by reading the weights, so it says little about what one more token costs.
        if done >= self.floor / 2:
            target = min(self.target_seconds, max(MIN_TARGET_SECONDS, LONG_STEP_RATIO * self.fastest_step))
            self.work_per_second = done / seconds
            self.step_work = self.work_per_second * target

    def ran_out_of_memory(self, tokens: int) -> None:
        self.memory_limit = max(1, min(tokens, self.memory_limit or tokens) // 2)
        self.steps_that_fit = 0

    def relax(self) -> None:
        """Try a larger memory limit. Call this only when a request has ended.

        A step that fails makes its requests recompute their KV. If the limit could rise at any time, a long request
        might be thrown back again and again, and never finish.
        """
        if self.memory_limit and self.steps_that_fit >= STEPS_TO_RELAX:
            self.memory_limit = 2 * self.memory_limit if self.memory_limit < self.ceiling else None
            self.steps_that_fit = 0
