"""Host memory for a KV pool. A pool of recurrent states uses it too, with each slot as one page.

The pool is an anonymous memory map. The operating system supplies its memory only as it is first written, so a large
pool costs nothing until it is used, and `release` can give the memory of unused KV pages back.
"""

import math
import mmap
from collections.abc import Sequence
from itertools import groupby

import torch


class HostPool:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """`shape` is (regions, pages, ...). A region is a layer, or its K or V, and a page has a part in each."""
        self._memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        self.tensor = torch.frombuffer(self._memory, dtype=dtype).view(shape)

    def release(self, pages: Sequence[int]) -> None:
        """Tell the operating system that the contents of these pages are no longer needed."""
        regions, page_count = self.tensor.shape[:2]
        page_bytes = len(self._memory) // (regions * page_count)
        # Consecutive page numbers differ from their places in the sorted list by the same amount.
        for _, pairs in groupby(enumerate(sorted(pages)), key=lambda pair: pair[1] - pair[0]):
            consecutive = [page for _, page in pairs]
            for region in range(regions):
                start = (region * page_count + consecutive[0]) * page_bytes
                end = start + len(consecutive) * page_bytes
                # The system frees whole memory pages. Round inwards, because one at the edge may also hold part
                # of a KV page that is still in use.
                start += -start % mmap.PAGESIZE
                end -= end % mmap.PAGESIZE
                if start < end:
                    self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)
