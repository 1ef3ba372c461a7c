"""A request to a diffusion model. Its row is a denoising pass, which comes back as the block with fewer masks.

`tokens` is the canvas: what is known, then masks to the end of the current block (SDAR) or of the
whole answer (LLaDA). A pass's KV is stale as soon as the pass is over, so `computed` falls back.
"""

from dataclasses import replace

from vsgl.protocol.messages import Progress, Submit
from vsgl.protocol.outputs import FinishReason
from vsgl.scheduler_proc.radix import Node
from vsgl.scheduler_proc.request import Request


class DenoisingRequest(Request):
    def __init__(self, submit: Submit, arrival: int, root: Node) -> None:
        super().__init__(submit, arrival, root)
        assert submit.sampling.denoising
        self.plan = plan = submit.sampling.denoising
        self.released = list(self.tokens)  # The prompt and the output: never a mask, and never taken back.
        self.passes_to_release = submit.passes
        self.end = plan.block_at(self.limit - 1).stop
        self.block = self.end if plan.full_attention else plan.block_length
        self.forget()

    @property
    def decoding(self) -> int:
        """A block's first pass is the longest: the whole canvas, or also the block before it, for its final KV."""
        if self.plan.full_attention:
            return self.end
        return self.pending if self.pending <= 2 * self.block else 0

    @property
    def reusable(self) -> int:
        return self.current.start

    @property
    def wants_tokens(self) -> bool:
        return True  # The last block is finished, though `max_tokens` may cut it.

    def forget(self) -> None:
        """Go back to the last whole block, which is all that a `Submit` can say."""
        super().forget()
        self.passes = self.passes_to_release
        self.current = self.plan.block_at(len(self.released))
        self.known = max(self.current.start, len(self.submit.prompt))  # No mask comes before this.
        self.tokens = self.released[: self.known]
        self._add_masks()

    def advance(self, computed: int, progress: Progress) -> Progress:
        if not progress.tokens:
            self.computed += computed
            return progress
        self.passes += self.known >= len(self.released)  # A pass that only catches up was counted the first time.
        self._write(progress.tokens)
        new, stop_ids = self.tokens[len(self.released) : min(self.known, self.limit)], self.submit.sampling.stop_ids
        stop = next((place for place, token in enumerate(new) if token in stop_ids), None)
        new = new if stop is None else new[: stop + 1]
        if new:
            self.released, self.passes_to_release = self.released + new, self.passes
        finish_reason: FinishReason | None = (
            "stop" if stop is not None else "length" if self.known == self.end else None
        )

        filled, exact = self.known == self.current.stop, not self.plan.full_attention
        self.computed = self.current.start if exact or (self.plan.prefix_cache and not filled) else 0
        if filled and not finish_reason:
            self.current = self.plan.block_at(self.known)
            self._add_masks()
        return Progress(self.id, new, passes=self.passes, finish_reason=finish_reason)

    def resumed(self) -> Submit:
        return replace(self.submit, output=self.released[len(self.submit.prompt) :], passes=self.passes)

    def _write(self, block: list[int]) -> None:
        """What was released stands, even on a backend that would not choose it again."""
        for position, token in zip(self.current, block, strict=True):
            if token != self.plan.mask_id:
                self.tokens[position] = self.released[position] if position < len(self.released) else token
        while self.known < self.current.stop and self.tokens[self.known] != self.plan.mask_id:
            self.known += 1

    def _add_masks(self) -> None:
        end = self.end if self.plan.full_attention else self.current.stop
        self.tokens += [self.plan.mask_id] * (end - len(self.tokens))
