"""Cutting a step's attention into tasks, once for all its layers.

A context is cut into blocks of positions at fixed places. A span is a few tokens, its members, and a run of blocks that
they all read from the same pages. A task is one KV head of one span. It leaves a partial result for each member, and a
later operation merges each token's partial results.

- A prefill has many tokens, so a span takes a few of them through their whole context.
- A decoding row has too few tokens to keep the threads busy, so each block of its context is a span of its own. Rows
  that share a prefix then join the same spans, and its K and V are read once for all of them.
- With a sliding window, a token has only the blocks that its window touches.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from vsgl.kernels.batch import Batch, Indices
from vsgl.protocol.messages import PAGE_SIZE

BLOCK = 128  # The positions in a block. The bits of the results depend on this, and on nothing else in this file.
BLOCK_PAGES = BLOCK // PAGE_SIZE
SPLIT_TOKENS = 8  # A row of up to this many tokens is split by block.
# Longer rows are split too if the step would otherwise have fewer tasks than this for each thread.
TASKS_PER_THREAD = 2

# The columns of `spans`, and those of `members`.
FIRST_MEMBER, MEMBER_COUNT, BLOCK_TABLE, START, END, SPAN_COLUMNS = range(6)
TOKEN, FIRST_VISIBLE, VISIBLE, PARTIAL, MEMBER_COLUMNS = range(5)

Member = tuple[int, int, int, int]


@dataclass(frozen=True)
class AttentionTasks:
    spans: Indices  # The last one is there twice, since a task prefetches for the next.
    members: Indices
    partial_bounds: Indices  # Token t has the partial results from partial_bounds[t] up to partial_bounds[t + 1].


def cut_attention(
    batch: Batch, window: int | None, span_tokens: int, kv_heads: int, threads: int, max_partials: int
) -> AttentionTasks:
    """A span has up to `span_tokens` members. Rows are split only while there are at most `max_partials` results."""
    bounds = batch.bounds.tolist()
    visible = batch.visible.tolist()
    firsts = batch.first_visible(window).tolist()
    has_few_tasks = math.ceil(len(visible) / span_tokens) * kv_heads < TASKS_PER_THREAD * threads
    partial_bounds = [0]
    # Each run of blocks is (where its block table starts in `batch.pages`, start, end, its readers).
    runs: list[tuple[int, int, int, list[Member]]] = []
    readers_of_pages: defaultdict[bytes, list[Member]] = defaultdict(list)
    for first, last, table in zip(bounds, bounds[1:], batch.page_bounds.tolist(), strict=False):
        tokens = range(first, last)
        context = visible[last - 1]
        blocks = range(firsts[first] // BLOCK, math.ceil(context / BLOCK))
        has_room = partial_bounds[-1] + len(tokens) * len(blocks) <= max_partials
        is_split = has_room and (len(tokens) <= SPLIT_TOKENS or has_few_tasks)
        for t in tokens:
            own_blocks = math.ceil(visible[t] / BLOCK) - firsts[t] // BLOCK
            partial_bounds.append(partial_bounds[-1] + (own_blocks if is_split else 1))
        if not is_split:
            runs.append((table, 0, context, [(t, firsts[t], visible[t], partial_bounds[t]) for t in tokens]))
            continue
        block_table = batch.pages[table : table + math.ceil(context / PAGE_SIZE)]
        for block in blocks:
            start = block * BLOCK
            readers = readers_of_pages[block_table[block * BLOCK_PAGES : (block + 1) * BLOCK_PAGES].tobytes()]
            if not readers:
                runs.append((table, start, start + BLOCK, readers))
            readers += [
                (t, firsts[t], visible[t], partial_bounds[t] + block - firsts[t] // BLOCK)
                for t in tokens
                if firsts[t] - BLOCK < start < visible[t]
            ]

    spans = []
    members: list[Member] = []
    for table, start, end, readers in runs:
        for first in range(0, len(readers), span_tokens):
            own = readers[first : first + span_tokens]
            # A row's tokens are in order, and the first of them sees furthest back.
            own_start = max(start, own[0][FIRST_VISIBLE] // BLOCK * BLOCK)
            spans.append((len(members), len(own), table, own_start, min(end, max(member[VISIBLE] for member in own))))
            members += own
    return AttentionTasks(np.array(spans + spans[-1:]), np.array(members), np.array(partial_bounds))
