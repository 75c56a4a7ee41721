"""The input buffers of one decoder graph, which are kept from step to step."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.batches import PagedBatch, StateBatch
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.specs import SlidingWindowCache
from vlm_server.runner.host_table import HostTable
from vlm_server.runner.kv_cache import PageTable, WindowTable
from vlm_server.runner.state_slots import StateSlots
from vlm_server.settings.limits import CacheGroup, Limits
from vlm_server.text_decoder.batch import Batch
from vlm_server.text_decoder.positions import MROPE_AXES
from vlm_server.types.step import Chunk


class BatchShape(NamedTuple):
    """The size limits of the batch that one decoder graph accepts."""

    num_rows: int
    num_seqs: int
    max_query_len: int  # rows of one sequence
    context: int  # keys of one sequence
    shares_context: bool = False  # `context` also bounds the keys of all sequences together
    max_state_saves: int = 0  # 0 if the graph has no recurrent layer
    is_tail: bool = False  # the rows' keys are cached already, and so are the rest of their images'


class BatchBuffers:
    """Lays chunks out as a ragged batch in host arrays, and uploads them to `batch`."""

    def __init__(
        self,
        ops: Backend,
        shape: BatchShape,
        limits: Limits,
        vocab: TensorSlice,
        host_table: HostTable | None,
    ) -> None:
        num_rows, num_seqs, self._max_query_len = shape[:3]
        self._ops, self._vocab, self._host_table = ops, vocab, host_table
        self._ids = np.zeros((num_rows, 1), np.int32)
        self._mask = np.zeros((num_rows, 1), np.float32)
        self._positions = np.zeros((num_rows, MROPE_AXES), np.int32)
        self._query_starts = np.zeros(num_seqs + 1, np.int32)
        self._key_bounds = np.tile(np.array([0, 1], np.int32), (num_rows, 1))
        self._tables = [_new_table(ops, shape, limits, group) for group in limits.paged_groups]
        # Each group's table with the index of its pages in a chunk, by the way that it is written.
        self._full: list[tuple[int, PageTable]] = []
        self._windows: list[tuple[int, WindowTable]] = []
        # Memory views are faster than numpy for single values.
        self._row_cells = [
            x.data for x in (self._ids, self._mask, self._positions, self._key_bounds)
        ]
        self._start_cells = self._query_starts.data
        self._used = 0, 0  # the numbers of sequences and of rows in the previous batch

        self._uploads: list[tuple[Tensor, Tensor, PageTable | None]] = []
        query_starts, causal_bounds = self._place(self._query_starts), self._place(self._key_bounds)
        paged = []
        for index, (cache, _) in enumerate(limits.paged_groups):
            table, key_bounds = self._tables[index], causal_bounds
            if isinstance(cache, SlidingWindowCache):
                window = WindowTable(table, cache, limits.page_size, shifts=ops.pads_context)
                self._windows.append((index, window))
                key_bounds = self._place(window.key_bounds)
            else:
                self._full.append((index, table))
            paged.append(
                PagedBatch(
                    self._place(table.slots),
                    self._place(table.pages, table),
                    query_starts,
                    key_bounds,
                    max_query_len=self._max_query_len,
                    max_total_pages=table.width if shape.shares_context else None,
                    is_causal=key_bounds is causal_bounds,
                )
            )

        self._state_slots, states, embeddings = None, None, None
        if shape.max_state_saves:
            slots = StateSlots(num_seqs, shape.max_state_saves, limits.num_state_slots)
            placed = self._place(slots.initial), self._place(slots.saves)
            self._state_slots = slots
            states = StateBatch(query_starts, *placed, max_query_len=self._max_query_len)
        if host_table:
            self._embeddings = lazy_zeros(num_rows, host_table.width, dtype=ops.activation_dtype)
            embeddings = self._place(self._embeddings)
        ids, mask, positions = map(self._place, (self._ids, self._mask, self._positions))
        self.batch = Batch(ids, mask, positions, tuple(paged), states, embeddings)

    def fill(self, chunks: list[Chunk], sampled_ids: Tensor) -> None:
        """Writes one sequence for each chunk. `sampled_ids` are the previous step's tokens."""
        row = 0
        for sequence, chunk in enumerate(chunks):
            start, count = chunk.start, len(chunk.token_ids)
            if count > self._max_query_len:
                raise IndexError(f"a chunk of {count} tokens is above {self._max_query_len}")
            for group, table in self._full:
                table.write(sequence, chunk.page_tables[group], row, start, start + count)
            for group, window in self._windows:
                window.write(sequence, chunk.page_tables[group], row, chunk)
            if chunk.is_decode:
                self._write_decode(chunk, row)
            else:
                self._write_prefill(chunk, row)
            self._start_cells[sequence + 1] = row = row + count
        if (len(chunks), row) != self._used:
            self._used = len(chunks), row
            self._query_starts[len(chunks) :] = row
            for table in self._tables:
                table.pad_from(row)
        if self._state_slots:
            self._state_slots.write(chunks)
        if self._host_table:
            self._host_table.read(chunks, self._embeddings)
        if chunks[0].source_chunk is None:
            self._upload()
        else:
            self._upload_with_device_tokens(chunks, sampled_ids)

    def _write_prefill(self, chunk: Chunk, row: int) -> None:
        rows = slice(row, row + len(chunk.token_ids))
        ids = chunk.token_ids - self._vocab.start
        is_local = (ids >= 0) & (ids < self._vocab.length)
        self._ids[rows, 0], self._mask[rows, 0] = ids * is_local, is_local
        for span in chunk.spans:
            self._mask[rows][max(0, span.offset - chunk.start) : span.end - chunk.start] = 0
        self._positions[rows] = chunk.positions
        self._key_bounds[rows, 1] = np.arange(chunk.start, chunk.end) + 1

    def _write_decode(self, chunk: Chunk, row: int) -> None:
        """Does what `_write_prefill` does, faster for a few tokens of text."""
        ids, mask, positions, key_bounds = self._row_cells
        tokens = zip(chunk.token_ids.tolist(), chunk.positions.tolist(), strict=True)
        for key_end, (token_id, position) in enumerate(tokens, chunk.start + 1):
            is_local = 0 <= token_id - self._vocab.start < self._vocab.length
            ids[row, 0], mask[row, 0] = (token_id - self._vocab.start) * is_local, is_local
            for axis, value in enumerate(position):
                positions[row, axis] = value
            key_bounds[row, 1] = key_end
            row += 1

    def _upload_with_device_tokens(self, chunks: list[Chunk], sampled_ids: Tensor) -> None:
        """Takes each chunk's token from `sampled_ids`, without waiting for the device."""
        count = len(chunks)
        self._ids[:count, 0] = np.array([chunk.source_chunk for chunk in chunks], np.int32)
        self._upload()
        ids = sampled_ids[self.batch.token_ids[:count, 0], :1] - self._vocab.start
        is_local = (ids >= 0) & (ids < self._vocab.length)
        self.batch.token_ids[:count], self.batch.token_mask[:count] = ids * is_local, is_local

    def _place(self, array: NDArray[Any] | Tensor, table: PageTable | None = None) -> Tensor:
        """Puts `array` on the device. It is uploaded in each step, or when `table` has changed."""
        placed = self._ops.place(host := torch.as_tensor(array))
        if placed is not host:
            self._uploads.append((placed, host, table))
        return placed

    def _upload(self) -> None:
        for placed, host, table in self._uploads:
            if table is None:
                self._ops.upload(placed, host)
            elif table.has_new_pages:
                self._ops.upload(placed, host)
                table.has_new_pages = False


def _new_table(ops: Backend, shape: BatchShape, limits: Limits, group: CacheGroup) -> PageTable:
    """Makes a group's page table. Where the context is padded, a window's is kept narrow."""
    width, cache = math.ceil(shape.context / limits.page_size), group.spec
    if ops.pads_context and isinstance(cache, SlidingWindowCache):
        holds_several = shape.shares_context and shape.num_seqs > 1
        reaches_ahead = shape.is_tail and cache.bidirectional_spans
        if not (holds_several or reaches_ahead):
            width = min(width, limits.pages_per_sequence(cache, shape.max_query_len))
    return PageTable(shape.num_rows, shape.num_seqs, width, limits.page_size, group.num_pages)
