"""A step's rows as the flat index arrays that the model and the kernels read.

The tokens of all rows lie end to end, with no padding. Most kernels treat each token alone and never learn where a
row ends. Attention needs the rest: the slot that each token's K and V go to, and each row's block table, which is the
list of its request's pages in order of position. A recurrent layer needs each row's bounds and its state slots.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vsgl.protocol.messages import PAGE_SIZE, Row

Indices = NDArray[np.int64]
NO_SLOT = -1


def indices(values: Iterable[int]) -> Indices:
    return np.fromiter(values, np.int64)


class Layers(NamedTuple):
    """The layers that a batch goes through. With an `end`, it pauses before that layer."""

    first: int = 0
    end: int | None = None


ALL_LAYERS = Layers()


@dataclass(frozen=True)
class Batch:
    # These four have one entry for each token.
    tokens: Indices
    positions: Indices
    slots: Indices  # The slot mapping: the token's K and V go to page * PAGE_SIZE + offset.
    visible: Indices  # The token attends to this many of its request's positions, counted from the first.
    # Row r has the tokens tokens[bounds[r]:bounds[r + 1]] and the block table pages[page_bounds[r]:page_bounds[r + 1]].
    bounds: Indices
    pages: Indices
    page_bounds: Indices
    rows: Sequence[Row]
    outputs: Indices  # The indices of the tokens whose final hidden states are wanted, in rising order.

    @classmethod
    def of(cls, rows: Sequence[Row], outputs: Sequence[int] | None = None) -> "Batch":
        """By default every token is an output. There must be at least one."""
        positions, slots, visible = [], [], []
        for row in rows:
            end = row.end
            for position in range(row.start, end):
                page = row.pages[position // PAGE_SIZE]
                # A token sees to the end of its block of positions. Blocks of one give the causal mask.
                block_end = (position // row.block_length + 1) * row.block_length
                positions.append(position)
                slots.append(page * PAGE_SIZE + position % PAGE_SIZE)
                visible.append(min(end, block_end))
        return cls(
            tokens=indices(chain.from_iterable(row.tokens for row in rows)),
            positions=indices(positions),
            slots=indices(slots),
            visible=indices(visible),
            bounds=indices(accumulate((len(row.tokens) for row in rows), initial=0)),
            pages=indices(chain.from_iterable(row.pages for row in rows)),
            page_bounds=indices(accumulate((len(row.pages) for row in rows), initial=0)),
            rows=rows,
            outputs=np.arange(len(positions)) if outputs is None else indices(outputs),
        )

    @property
    def outputs_all(self) -> bool:
        return len(self.outputs) == len(self.tokens)

    @property
    def layers(self) -> Layers:
        """All of a batch's rows go through the same ones."""
        return Layers(self.rows[0].first_layer, self.rows[0].end_layer)

    def of_outputs(self) -> "Batch":
        """The output tokens alone, as attention's queries. A row that has none is left out."""
        counts = np.diff(self.outputs.searchsorted(self.bounds))
        has_outputs = counts > 0
        page_counts = np.diff(self.page_bounds)
        return Batch(
            tokens=self.tokens[self.outputs],
            positions=self.positions[self.outputs],
            slots=self.slots[self.outputs],
            visible=self.visible[self.outputs],
            bounds=indices(accumulate(counts[has_outputs], initial=0)),
            pages=self.pages[has_outputs.repeat(page_counts)],
            page_bounds=indices(accumulate(page_counts[has_outputs], initial=0)),
            rows=list(compress(self.rows, has_outputs)),
            outputs=np.arange(len(self.outputs)),
        )

    def in_window(self) -> "Batch":
        """The same tokens, with the block tables and the slots of the layers that have a sliding window."""
        if not self.rows[0].window_pages:
            return self
        pages = indices(chain.from_iterable(row.window_pages for row in self.rows))
        places, offsets = np.divmod(self.positions, PAGE_SIZE)
        own = pages[self.page_bounds[:-1].repeat(np.diff(self.bounds)) + places]
        return replace(self, pages=pages, slots=own * PAGE_SIZE + offsets)

    def first_visible(self, window: int | None) -> Indices:
        """For each token, the first position that it attends to."""
        return (self.visible - window).clip(min=0) if window else np.zeros_like(self.visible)

    def check_pages(self, total: int) -> None:
        """Kernels check no bounds, so a page beyond the pool would read or write other memory."""
        if not 0 <= self.pages.min() <= self.pages.max() < total:
            raise IndexError(f"pages from {self.pages.min()} to {self.pages.max()} are not all among {total}")

    def state_slots(self) -> tuple[Indices, Indices]:
        """For each row, the slot of the recurrent state that it starts from. For each token, the one that it writes.

        A row at position 0 has `NO_SLOT`, since it starts from zeros. So has a token whose state is not kept.
        """
        sources = indices(row.states[row.start] if row.start else NO_SLOT for row in self.rows)
        ends = ((row, row.start + 1 + index) for row in self.rows for index in range(len(row.tokens)))
        return sources, indices(row.states.get(end, NO_SLOT) for row, end in ends)

    def spans(self, most: int) -> Indices:
        """Cut each row into spans of up to `most` tokens, which attention handles together.

        The result is [spans, 3]: a span's first token, its token count, and where its block table starts in `pages`.
        """
        bounds = self.bounds.tolist()
        spans = []
        for start, end, table_start in zip(bounds, bounds[1:], self.page_bounds.tolist(), strict=False):
            for first in range(start, end, most):
                spans.append((first, min(most, end - first), table_start))
        return np.array(spans)
