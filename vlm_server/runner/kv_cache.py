"""Allocates the layers' caches, and holds the page table of each cache group."""

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.specs import ModelSpec, RecurrentStateCache, SlidingWindowCache
from vlm_server.settings.limits import Limits
from vlm_server.types.step import PADDING_PAGE, Chunk

MAX_SCALAR_ROWS = 8  # up to this many rows, a Python loop is faster than numpy


def allocate_caches(
    ops: Backend, spec: ModelSpec, limits: Limits, kv_dtype: torch.dtype
) -> list[Tensor]:
    """Returns the `caches` of `Decoder.forward`, each as long as its group's pool."""
    num_pages, tensors = dict(limits.cache_groups), list[Tensor]()
    for cache in (layer.cache for layer in spec.layers if layer.cache):
        pages = num_pages[cache]
        if isinstance(cache, RecurrentStateCache):
            history = ops.zeros(pages, *cache.history_shape, dtype=torch.float32)
            tensors += history, ops.new_state_cache(pages, *cache.state_shape)
        else:
            shape = pages, cache.num_kv_heads, limits.page_size, cache.head_dim
            tensors.append(ops.new_kv_cache(*shape, kv_dtype))
    return tensors


class PageTable:
    """One cache group's page table and slot mapping for one graph, on the host.

    The kernels trust page numbers and lengths, so all of them are checked here.
    """

    def __init__(
        self, num_rows: int, num_seqs: int, width: int, page_size: int, num_pages: int
    ) -> None:
        self.width, self._page_size, self._num_pages = width, page_size, num_pages
        self.slots = np.full(num_rows, PADDING_PAGE * page_size, np.int32)
        self.pages = np.full((num_seqs, width), PADDING_PAGE, np.int32)
        self._slot_cells = self.slots.data
        self._written: list[list[int]] = [[] for _ in range(num_seqs)]

    def write(self, sequence: int, pages: list[int], row: int, start: int, end: int) -> None:
        """Sets a sequence's pages, and the slots of its tokens `start` to `end` from `row` on.

        Table entries beyond the sequence's pages keep stale values; attention masks them out.
        """
        pages, page_size = pages[: self.width], self._page_size
        if not 0 <= start < end <= len(pages) * page_size:
            raise IndexError(f"tokens {start} to {end} are outside {len(pages) * page_size} slots")
        if pages != self._written[sequence]:
            if min(pages) < 0 or max(pages) >= self._num_pages:
                raise IndexError(f"a page table leads outside the pool's {self._num_pages} pages")
            self.pages[sequence, : len(pages)] = self._written[sequence] = pages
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


class WindowTable:
    """A sliding group's page table, with the group's own key bounds.

    If it `shifts`, a sequence's table starts at the first page in the window, and its bounds count
    from that page. The table can then be as narrow as the window. The CPU kernels get unshifted
    tables: their KV tiles are aligned to key 0, so a shift would change the rounding.
    """

    def __init__(
        self, table: PageTable, cache: SlidingWindowCache, page_size: int, shifts: bool
    ) -> None:
        self.table, self._cache, self._page_size, self._shifts = table, cache, page_size, shifts
        self.key_bounds = np.tile(np.array([0, 1], np.int32), (len(table.slots), 1))
        self._bound_cells = self.key_bounds.data

    def write(self, sequence: int, pages: list[int], row: int, chunk: Chunk) -> None:
        """Sets a sequence's pages, and the slots and key bounds of its rows from `row` on."""
        window, page_size = self._cache.window, self._page_size
        skipped = max(0, chunk.start + 1 - window) // page_size if self._shifts else 0
        pages, origin = pages[skipped : skipped + self.table.width], skipped * page_size
        start, end = chunk.start - origin, chunk.end - origin
        self.table.write(sequence, pages, row, start, end)
        bounds = self.key_bounds[row : row + end - start]
        if end - start <= MAX_SCALAR_ROWS:
            for at, key_end in enumerate(range(start + 1, end + 1), row):
                self._bound_cells[at, 0] = max(0, key_end - window)
                self._bound_cells[at, 1] = key_end
        else:
            bounds[:, 1] = np.arange(start, end) + 1
            bounds[:, 0] = np.maximum(0, bounds[:, 1] - window)
        # An image's token sees the rest of its image, but no further back than any other token.
        for span in chunk.spans if self._cache.bidirectional_spans else ():
            if span.end - origin > len(pages) * page_size:
                raise IndexError(f"an image that ends at token {span.end} is outside its pages")
            rows = slice(max(0, span.offset - chunk.start), span.end - chunk.start)
            bounds[rows, 1] = span.end - origin
