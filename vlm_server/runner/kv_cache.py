"""Allocates the KV caches, and holds the page table of each cache group."""

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.specs import ModelSpec
from vlm_server.settings.limits import Limits
from vlm_server.types.step import PADDING_PAGE

MAX_SCALAR_ROWS = 8  # up to this many rows, a Python loop is faster than numpy


def allocate_kv_caches(
    ops: Backend, spec: ModelSpec, limits: Limits, dtype: torch.dtype
) -> list[Tensor]:
    """Returns a cache for each layer, with its own shape and its group's number of pages."""
    num_pages = {group.spec: group.num_pages for group in limits.cache_groups}
    return [
        ops.new_kv_cache(
            num_pages[cache], cache.num_kv_heads, limits.page_size, cache.head_dim, dtype
        )
        for layer in spec.layers
        if (cache := layer.cache)
    ]


class PageTable:
    """One cache group's page table and slot mapping for one graph, on the host.

    The kernels trust page numbers and lengths, so all of them are checked here.
    """

    def __init__(
        self, num_rows: int, num_seqs: int, width: int, page_size: int, num_pages: int
    ) -> None:
        self._width, self._page_size, self._num_pages = width, page_size, num_pages
        self.slots = np.full(num_rows, PADDING_PAGE * page_size, np.int32)
        self.pages = np.full((num_seqs, width), PADDING_PAGE, np.int32)
        self.has_new_pages = False  # set when `pages` changes, and cleared by whoever uploads it
        self._slot_cells = self.slots.data
        self._written: list[list[int]] = [[] for _ in range(num_seqs)]

    def write(self, sequence: int, pages: list[int], row: int, start: int, end: int) -> None:
        """Sets a sequence's pages, and the slots of its tokens `start` to `end` from `row` on.

        Table entries beyond the sequence's pages keep stale values; attention masks them out.
        """
        pages, page_size = pages[: self._width], self._page_size
        if not 0 <= start < end <= len(pages) * page_size:
            raise IndexError(f"tokens {start} to {end} are outside {len(pages) * page_size} slots")
        if pages != self._written[sequence]:
            if min(pages) < 0 or max(pages) >= self._num_pages:
                raise IndexError(f"a page table leads outside the pool's {self._num_pages} pages")
            self.pages[sequence, : len(pages)] = self._written[sequence] = pages
            self.has_new_pages = True
        if end - start <= MAX_SCALAR_ROWS:
            for index in range(start, end):
                slot = pages[index // page_size] * page_size + index % page_size
                self._slot_cells[row + index - start] = slot
        else:
            page, offset = np.divmod(np.arange(start, end), page_size)
            self.slots[row : row + end - start] = self.pages[sequence, page] * page_size + offset

    def pad_from(self, row: int) -> None:
        """Makes the rows from `row` on write to the padding page."""
        self.slots[row:] = PADDING_PAGE * self._page_size
