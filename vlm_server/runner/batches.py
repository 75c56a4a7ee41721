"""The input buffers of one decoder graph, which are kept from step to step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.batches import PagedBatch, StateBatch
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.specs import SlidingWindowCache
from vlm_server.runner.head_buffers import NO_SOURCE, HeadBuffers, sampled_tokens
from vlm_server.runner.host_table import HostTable
from vlm_server.runner.kv_cache import PageTable, WindowTable
from vlm_server.runner.next_tokens import NextTokenBuffers
from vlm_server.runner.packed_inputs import Packed, PackedInputs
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
    is_tail: bool = False  # for tail layers: the keys are cached, up to the end of a row's image


class DecodeInputs(NamedTuple):
    """What a decode graph takes besides its batch."""

    sources: Tensor  # [rows, 1]: the row of the last head graph that has the token, or NO_SOURCE
    vocab: Tensor  # [2]: this rank's first token id and their number; ranks share one graph
    controls: Tensor  # the sampling controls of the head graph that follows


class PackedBatch(NamedTuple):
    """An accelerator's form of a `Batch`, which takes one upload. The graph unpacks it."""

    packed: Packed  # the batch, and a decode graph's `DecodeInputs` or else None
    host_embeddings: Tensor | None
    head_tensors: tuple[Tensor, ...]  # for a decode graph: the head's controls and sampled ids


def forward_packed(forward: Callable[..., Any], inputs: PackedBatch, *by_row: Any) -> Any:
    batch, decode = inputs.packed.unpack()
    if decode is not None:
        controls, sampled_ids = inputs.head_tensors
        controls.copy_(decode.controls)
        ids, mask = _with_sampled_tokens(batch, decode, sampled_ids)
        batch = batch._replace(token_ids=ids, token_mask=mask)
    return forward(batch._replace(host_embeddings=inputs.host_embeddings), *by_row)


class BatchBuffers:
    """Lays chunks out as a ragged batch in host arrays. `inputs` is the graph's view of them.

    Only a decode graph's buffers are given `head`.
    """

    def __init__(
        self,
        ops: Backend,
        shape: BatchShape,
        limits: Limits,
        vocab: TensorSlice,
        host_table: HostTable | None,
        head: HeadBuffers | None = None,
        next_tokens: NextTokenBuffers | None = None,
    ) -> None:
        num_rows, num_seqs, self._max_query_len = shape[:3]
        self._ops, self._vocab, self._host_table, self._head = ops, vocab, host_table, head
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

        as_tensor = torch.from_numpy
        query_starts, causal_bounds = as_tensor(self._query_starts), as_tensor(self._key_bounds)
        paged = []
        for index, (cache, _) in enumerate(limits.paged_groups):
            table, key_bounds = self._tables[index], causal_bounds
            if isinstance(cache, SlidingWindowCache):
                window = WindowTable(table, cache, limits.page_size, shifts=ops.pads_context)
                self._windows.append((index, window))
                key_bounds = as_tensor(window.key_bounds)
            else:
                self._full.append((index, table))
            paged.append(
                PagedBatch(
                    as_tensor(table.slots),
                    as_tensor(table.pages),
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
            tensors = as_tensor(slots.initial), as_tensor(slots.saves)
            self._state_slots = slots
            states = StateBatch(query_starts, *tensors, max_query_len=self._max_query_len)
        if host_table:
            self._embeddings = lazy_zeros(num_rows, host_table.width, dtype=ops.activation_dtype)
            embeddings = ops.place(self._embeddings)
        ids, mask, positions = map(as_tensor, (self._ids, self._mask, self._positions))
        self._next_tokens, following = next_tokens, next_tokens.tensors if next_tokens else None
        self._batch = Batch(ids, mask, positions, tuple(paged), states, next_tokens=following)
        self._sources, self._decode = np.full((num_rows, 1), NO_SOURCE, np.int32), None
        if head:
            bounds = torch.tensor([vocab.start, vocab.length], dtype=torch.int32)
            self._decode = DecodeInputs(as_tensor(self._sources), bounds, head.host_controls)
        self._packer: PackedInputs | None = None
        self.inputs: Batch | PackedBatch = self._batch._replace(host_embeddings=embeddings)
        if ops.place(ids) is not ids:  # the device has memory of its own
            self._packer = PackedInputs(ops, (self._batch, self._decode))
            head_tensors = (head.controls, head.sampled_ids) if head else ()
            self.inputs = PackedBatch(self._packer.packed, embeddings, head_tensors)

    def fill(self, chunks: list[Chunk]) -> None:
        """Writes one sequence for each chunk."""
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
        if self._next_tokens:
            self._next_tokens.write(chunks)
        if self._packer:
            self._upload(self._packer, chunks)
        elif chunks[0].source_chunk is not None and self._head and self._decode:
            self._write_sources(chunks)
            ids, mask = _with_sampled_tokens(self._batch, self._decode, self._head.sampled_ids)
            self._ids[:], self._mask[:] = ids.numpy(), mask.numpy()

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

    def _write_sources(self, chunks: list[Chunk]) -> None:
        self._sources[:] = NO_SOURCE
        if chunks[0].source_chunk is not None:  # then every chunk has one, and a single row
            self._sources[: len(chunks), 0] = np.array([chunk.source_chunk for chunk in chunks])

    def _upload(self, packer: PackedInputs, chunks: list[Chunk]) -> None:
        if self._head:
            self._write_sources(chunks)
            self._head.controls_are_sent = True
        packer.upload()
        if (embeddings := self.inputs.host_embeddings) is not None:
            self._ops.upload(embeddings, self._embeddings)


def _with_sampled_tokens(
    batch: Batch, decode: DecodeInputs, sampled_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the batch's token ids and mask, with the tokens that the host has not read yet."""
    ids = sampled_tokens(sampled_ids, decode.sources) - decode.vocab[0]
    is_local, is_known = (ids >= 0) & (ids < decode.vocab[1]), decode.sources == NO_SOURCE
    ids = torch.where(is_known, batch.token_ids, torch.where(is_local, ids, 0))
    return ids, torch.where(is_known, batch.token_mask, is_local.float())


def _new_table(ops: Backend, shape: BatchShape, limits: Limits, group: CacheGroup) -> PageTable:
    """Makes a group's page table. Where the context is padded, a window's is kept narrow."""
    width, cache = math.ceil(shape.context / limits.page_size), group.spec
    if ops.pads_context and isinstance(cache, SlidingWindowCache):
        holds_several = shape.shares_context and shape.num_seqs > 1
        reaches_ahead = shape.is_tail and cache.bidirectional_spans
        if not (holds_several or reaches_ahead):
            width = min(width, limits.pages_per_sequence(cache, shape.max_query_len))
    return PageTable(shape.num_rows, shape.num_seqs, width, limits.page_size, group.num_pages)
