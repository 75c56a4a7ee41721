"""The decoder's inputs for one bucket, kept from step to step."""

import math

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend, PagedBatch
from vlm_server.kernels.graph import leaves, map_leaves
from vlm_server.kernels.shard import TensorSlice
from vlm_server.settings.limits import Limits
from vlm_server.text_decoder.batch import Batch
from vlm_server.text_decoder.positions import MROPE_AXES
from vlm_server.types.step import PADDING_PAGE, Chunk


class BatchBuffers:
    """Graphs read `batch`, a copy of the arrays. Padding rows write to the padding page.

    The kernels trust page numbers and lengths, so all of them are checked here.
    """

    def __init__(
        self,
        ops: Backend,
        sequences: int,
        tokens: int,
        context: int,
        limits: Limits,
        vocab: TensorSlice,
    ) -> None:
        page_size, rows = limits.page_size, sequences * tokens
        self._page_size, self._pool_pages, self._vocab = page_size, limits.num_pages, vocab
        self._ids = np.zeros((rows, 1), np.int32)
        self._shares = np.zeros((rows, 1), np.float32)
        self._positions = np.zeros((rows, MROPE_AXES), np.int32)
        self._slots = np.full(rows, PADDING_PAGE * page_size, np.int32)
        self._pages = np.full((sequences, math.ceil(context / page_size)), PADDING_PAGE, np.int32)
        self._starts = np.zeros(sequences, np.int32)
        self._key_bounds = np.tile(np.array([0, 1], np.int32), (rows, 1))
        query_starts = np.arange(sequences + 1, dtype=np.int32) * tokens
        arrays = self._ids, self._shares, self._positions, self._slots, self._pages, self._starts
        paged = self._slots, self._pages, query_starts, self._key_bounds, self._starts
        inputs = map(torch.from_numpy, arrays[:3])
        self._ops = ops
        self._host = Batch._make(
            (
                *inputs,
                (
                    PagedBatch(*map(torch.from_numpy, paged))._replace(
                        max_query_len=tokens, is_causal=True
                    ),
                ),
            )
        )
        self.batch: Batch = map_leaves(
            lambda x: ops.place(x) if isinstance(x, Tensor) else x, self._host
        )
        self._rows = 0
        # Quicker than numpy for single values.
        *self._row_cells, _, self._start_cells = (array.data for array in arrays)
        self._tables: list[list[int]] = [[] for _ in range(sequences)]

    def fill_prefill(self, chunk: Chunk) -> None:
        self._check_extent(chunk)
        count = len(chunk.token_ids)
        ids = chunk.token_ids - self._vocab.start
        held = (ids >= 0) & (ids < self._vocab.length)
        self._ids[:count, 0], self._shares[:count, 0] = ids * held, held
        for span in chunk.spans:
            self._shares[max(0, span.offset - chunk.start) : span.end - chunk.start] = 0
        self._positions[:count] = chunk.positions
        self._place(0, chunk.pages, chunk.start)
        page, offset = np.divmod(np.arange(chunk.start, chunk.end), self._page_size)
        self._slots[:count] = self._pages[0, page] * self._page_size + offset
        self._key_bounds[:count, 1] = np.arange(chunk.start, chunk.end) + 1
        self._pad_from(count)
        self._upload()

    def fill_decode(self, chunks: list[Chunk], drawn: Tensor) -> None:
        """A guess takes a row, as if it were another sequence's token."""
        (ids, shares, positions, slots), row = self._row_cells, 0
        for chunk in chunks:
            self._check_extent(chunk)
            tokens = zip(chunk.token_ids.tolist(), chunk.positions.tolist(), strict=True)
            for index, (token_id, position) in enumerate(tokens, chunk.start):
                held = 0 <= token_id - self._vocab.start < self._vocab.length
                ids[row, 0], shares[row, 0] = (token_id - self._vocab.start) * held, held
                for axis, place in enumerate(position):
                    positions[row, axis] = place
                page, offset = divmod(index, self._page_size)
                slots[row] = chunk.pages[page] * self._page_size + offset
                self._place(row, chunk.pages, index)
                self._key_bounds[row, 1] = index + 1
                row += 1
        self._pad_from(row)
        if places := [chunk.source_chunk for chunk in chunks if chunk.source_chunk is not None]:
            self._carry(places, drawn)
        else:
            self._upload()

    def _carry(self, places: list[int], drawn: Tensor) -> None:
        """Takes the tokens from the last step's draws, without waiting for the device."""
        count = len(places)
        self._ids[:count, 0] = places
        self._upload()
        ids = drawn[self.batch.token_ids[:count, 0], :1] - self._vocab.start
        held = (ids >= 0) & (ids < self._vocab.length)
        self.batch.token_ids[:count], self.batch.token_mask[:count] = ids * held, held

    def _check_extent(self, chunk: Chunk) -> None:
        room = min(len(chunk.pages), self._pages.shape[1]) * self._page_size
        if not 0 <= chunk.start < chunk.end <= room:
            raise IndexError(f"tokens {chunk.start} to {chunk.end} are outside {room} slots")

    def _upload(self) -> None:
        for placed, host in zip(leaves(self.batch), leaves(self._host), strict=True):
            if isinstance(host, Tensor):
                self._ops.upload(placed, host)

    def _place(self, sequence: int, pages: list[int], start: int) -> None:
        """Entries beyond its pages stay as they were, since attention masks them."""
        self._start_cells[sequence] = start
        if (pages := pages[: self._pages.shape[1]]) == self._tables[sequence]:
            return
        if min(pages) < 0 or max(pages) >= self._pool_pages:
            raise IndexError(f"a page table leads outside the pool's {self._pool_pages} pages")
        self._pages[sequence, : len(pages)] = self._tables[sequence] = pages

    def _pad_from(self, row: int) -> None:
        if row < self._rows:
            self._slots[row : self._rows] = PADDING_PAGE * self._page_size
            self._starts[row:] = 0
            self._key_bounds[row:, 1] = 1
        self._rows = row
