"""A request to a diffusion model. Its row is a denoising pass, which comes back as the block with fewer masks.

`tokens` is the canvas: what is known, then masks to the end of the current block (SDAR) or of the whole answer (LLaDA).

    prompt, earlier blocks | a b _ d _ _ | _ _ _ _ _ _ |
                           ^block.start                      the block that is being filled
                                 ^known                      no mask comes before this position
                                               ^max_length   where `max_tokens` cuts the answer
                                                       ^end  the end of the last block

`released` is what the tokenizer process has been sent. It reaches to `known`, or further while a request that was
preempted catches up.
"""

from dataclasses import replace

from vsgl.protocol.messages import PAGE_SIZE, Denoising, Progress, Row, Submit
from vsgl.protocol.outputs import FinishReason
from vsgl.protocol.status import RowKind
from vsgl.scheduler_proc.cache.radix_tree import Key, Node
from vsgl.scheduler_proc.request import Request


class DenoiseRequest(Request):
    def __init__(self, submit: Submit, arrival: int, root: Node) -> None:
        super().__init__(submit, arrival, root)
        assert isinstance(submit.task, Denoising)
        self.task = submit.task
        self.released = self.tokens[:]
        self.released_passes = submit.denoise_passes
        self.end = self.task.block_at(self.max_length - 1).stop
        # With full attention all KV depends on the whole canvas, so none of it is ever final or shared.
        self.full_attention = self.task.full_attention
        self.attention_block = self.end if self.full_attention else self.task.block_length
        self.drop_kv()

    def drop_kv(self) -> None:
        """Go back to the last whole block, since that is all that a `Submit` can describe."""
        super().drop_kv()
        self.passes = self.released_passes
        self.known = max(self.task.block_at(len(self.released)).start, self.prompt_tokens)
        self.tokens = self.released[: self.known]
        self._open_block()

    @property
    def prefilling(self) -> bool:
        # SDAR's first pass over a block also runs the block before it, to store that one's final KV.
        return not self.full_attention and self.pending > 2 * self.attention_block

    @property
    def reserved_tokens(self) -> int:
        return self.end if self.full_attention else self.pending

    @property
    def shareable_tokens(self) -> int:
        return 0 if self.full_attention else self.computed

    @property
    def reusable_tokens(self) -> int:
        return 0 if self.full_attention else self.block.start

    def page_inputs(self, start: int) -> Key:
        """A page's KV depends on the block length, and on the tokens up to the end of the page's last block."""
        end = start + PAGE_SIZE
        end += -end % self.attention_block
        return (self.attention_block, *self.tokens[start:end])

    def chunk_size(self, budget: int) -> int:
        if not self.prefilling:
            return self.pending
        # A token attends to the end of its block, so a chunk has to end at the edge of one.
        wanted_end = self.computed + min(self.pending, budget, self.submit.max_chunk or budget)
        blocks = max(wanted_end // self.attention_block, self.computed // self.attention_block + 1)
        return blocks * self.attention_block - self.computed

    def row(self, count: int) -> Row:
        end = self.computed + count
        is_pass = end == len(self.tokens)
        kind: RowKind = "denoise" if is_pass else "prefill"
        tokens = self.tokens[self.computed : end].tolist()
        return Row(self.id, kind, self.computed, tokens, pages=[], sample=is_pass, block_length=self.attention_block)

    def advance(self, row: Row, progress: Progress) -> Progress:
        if row.kind == "prefill":
            self.computed += len(row.tokens)
            return progress
        assert progress.block is not None
        if self.known >= len(self.released):  # A pass that only catches up was counted when it first ran.
            self.passes += 1
        self._write(progress.block)
        new_tokens, finish_reason = self._release()
        # The block's KV is stale, since its tokens have changed. With LLaDA all KV is stale, but `prefix_cache`
        # accepts that for what comes before the block, until the block is filled.
        filled = self.known == self.block.stop
        recompute_all = self.full_attention and (filled or not self.task.prefix_cache)
        self.computed = 0 if recompute_all else self.block.start
        if filled and not finish_reason:
            self._open_block()
        return Progress(self.id, new_tokens, finish_reason=finish_reason, denoise_passes=self.passes)

    def to_submit(self) -> Submit:
        return replace(self.submit, output=self.released[self.prompt_tokens :].tolist(), denoise_passes=self.passes)

    def _open_block(self) -> None:
        self.block = self.task.block_at(self.known)
        canvas_end = self.end if self.full_attention else self.block.stop
        self.tokens.extend([self.task.mask_id] * (canvas_end - len(self.tokens)))

    def _write(self, block: list[int]) -> None:
        """Put a pass's tokens on the canvas. A released token stays, even on a backend that now chooses another."""
        for position, token in zip(self.block, block, strict=True):
            if token != self.task.mask_id:
                self.tokens[position] = self.released[position] if position < len(self.released) else token
        while self.known < self.block.stop and self.tokens[self.known] != self.task.mask_id:
            self.known += 1

    def _release(self) -> tuple[list[int], FinishReason | None]:
        """Release the tokens that no longer have a mask before them, up to one that stops the request."""
        new_tokens = self.tokens[len(self.released) : min(self.known, self.max_length)].tolist()
        finish_reason: FinishReason | None = "length" if self.known == self.end else None
        for index, token in enumerate(new_tokens):
            if token in self.submit.sampling.stop_ids:
                new_tokens = new_tokens[: index + 1]
                finish_reason = "stop"
                break
        if new_tokens:
            self.released.extend(new_tokens)
            self.released_passes = self.passes
        return new_tokens, finish_reason
