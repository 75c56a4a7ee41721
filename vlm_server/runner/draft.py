"""Runs a learned draft head, which proposes the tokens that the next step verifies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.backend import NO_TOKEN
from vlm_server.kernels.batches import SamplingControls, SamplingTensors
from vlm_server.kernels.graph import BoundGraph
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.batches import BatchBuffers, BatchShape, PackedBatch, forward_packed
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.runner.next_tokens import NextTokenBuffers
from vlm_server.settings.buckets import smallest_bucket
from vlm_server.text_decoder.draft_head import DraftHead
from vlm_server.text_decoder.positions import MROPE_AXES
from vlm_server.types.request import SampledToken
from vlm_server.types.step import Chunk


@dataclass
class Cursor:
    """Where the head is in one sequence."""

    chunk: Chunk
    results: list[SampledToken]  # the chunk's; the drafts are appended to them
    state_row: int  # of the first state, among those that are kept
    num_drafts: int
    index: int  # of the head's next row in the sequence
    position: list[int]  # that row's rotary position
    token: int  # the token after that row


class DraftGraphs:
    """The head's graphs, each of which drafts one more token for every sequence.

    The decoder's graphs fill the head's cache, taking each draft token as accepted. Only a
    sequence's last accepted row then has the wrong next token, and drafting starts from that row.
    """

    def __init__(self, head: DraftHead, deployment: Deployment, graph_stats: GraphStats) -> None:
        self._head, self._ops, self._graph_stats = head, head.ops, graph_stats
        self._deployment, limits, layer = deployment, deployment.limits, head.config.layer
        self._max_drafts, self._has_mrope = limits.num_speculative_tokens, layer.mrope is not None
        self._sizes = deployment.draft_sizes
        self._contexts = deployment.buckets.contexts(self._ops.pads_context)
        cache, groups = deployment.decoder_spec.layers[-1].cache, enumerate(limits.paged_groups)
        self._group = next(index for index, group in groups if group.spec == cache)
        # A step's states of all decode rows, and of the last row of each prompt that ends.
        self._kept, self._states = (
            self._ops.zeros(rows, layer.hidden_size, dtype=self._ops.activation_dtype)
            for rows in (limits.max_decode_rows + limits.max_num_seqs, self._sizes[-1])
        )
        self._keep, self._copy_in = map(self._ops.row_copier, (self._kept, self._states))
        self._first_kept_row: dict[int, int] = {}  # by request id
        self._num_kept = 0
        self._graphs: dict[tuple[int, int], tuple[BatchBuffers, BoundGraph]] = {}

    @property
    def forward_with_target(self) -> Callable[..., Any]:
        """What the decoder's graphs run in place of `Decoder.forward`."""
        return partial(self._head.forward_with_target, self._group)

    def next_token_buffers(self, num_rows: int) -> NextTokenBuffers:
        return NextTokenBuffers(num_rows, self._head.target.vocab_slice, self._has_mrope)

    def compile(self, cache: Tensor) -> None:
        ops, limits, rows = self._ops, self._deployment.limits, self._sizes[-1]
        limits = replace(limits, cache_groups=(limits.paged_groups[self._group],))
        greedy = (
            ops.place(torch.tensor([SamplingControls()] * rows, dtype=torch.float32)),
            ops.zeros(rows, self._head.config.vocab_size, dtype=torch.float32),
            ops.zeros(rows, self._head.config.vocab_size, dtype=torch.uint8),
        )
        for context in self._contexts:
            for size in self._sizes:
                shape = BatchShape(size, size, 1, context)
                buffers = BatchBuffers(ops, shape, limits, self._head.target.vocab_slice, None)
                function: Callable[..., Any] = partial(self._head.draft, cache)
                if isinstance(buffers.inputs, PackedBatch):
                    function = partial(forward_packed, function)
                sampling = [*(x[:size] for x in greedy), self._deployment.small_top_k]
                inputs = buffers.inputs, self._states[:size], SamplingTensors._make(sampling)
                self._graphs[size, context] = buffers, ops.compile(function, *inputs).bind(*inputs)

    def keep_states(self, chunks: list[Chunk], states: Tensor) -> None:
        """Copies, from a decoder graph's states, those that drafting may start from."""
        end, ranges = 0, list[tuple[int, int]]()
        at = self._num_kept
        for chunk in chunks:
            end += len(chunk.token_ids)
            if chunk.next_token is None:
                first = end - 1 - chunk.num_draft_tokens
                self._first_kept_row[chunk.request_id] = self._num_kept
                self._num_kept += end - first
                is_adjacent = ranges and ranges[-1][1] == first
                ranges.append((ranges.pop()[0] if is_adjacent else first, end))
        for first, end in ranges:
            self._keep(at, states, first, end - first)
            at += end - first

    def draft(self, chunks: list[Chunk], results: list[list[SampledToken]]) -> None:
        """Appends draft tokens to the results of each chunk that asks for them."""
        pairs = zip(chunks, results, strict=True)
        found = (self._cursor(chunk, sampled) for chunk, sampled in pairs if chunk.draft_end)
        cursors = [cursor for cursor in found if cursor.token != NO_TOKEN]
        self._first_kept_row, self._num_kept = {}, 0
        cursors.sort(key=lambda cursor: -cursor.num_drafts)  # so that rows leave from the end
        for row, cursor in enumerate(cursors):
            self._copy_in(row, self._kept, cursor.state_row, 1)
        for done in range(cursors[0].num_drafts if cursors else 0):
            self._advance([cursor for cursor in cursors if cursor.num_drafts > done])

    def _cursor(self, chunk: Chunk, results: list[SampledToken]) -> Cursor:
        count, accepted = chunk.num_draft_tokens, 0
        sampled, drafts = results[-1 - count :], chunk.token_ids[len(chunk.token_ids) - count :]
        while accepted < count and sampled[accepted].token_id == drafts[accepted]:
            accepted += 1
        index = chunk.end - 1 - count + accepted
        position = [index] * MROPE_AXES
        if self._has_mrope:
            position = chunk.positions[index - chunk.start].tolist()
        state_row = self._first_kept_row[chunk.request_id] + accepted
        num_drafts = min(self._max_drafts, chunk.draft_end - index)
        token = sampled[accepted].token_id
        return Cursor(chunk, results, state_row, num_drafts, index, position, token)

    def _advance(self, cursors: list[Cursor]) -> None:
        rows, size = len(cursors), smallest_bucket(self._sizes, len(cursors))
        context = smallest_bucket(self._contexts, 1 + max(cursor.index for cursor in cursors))
        buffers, graph = self._graphs[size, context]
        buffers.fill(list(map(self._row_of, cursors)))
        if adapters := self._head.target.adapters:  # an adapter may change an MTP head's layer
            adapters.select([cursor.chunk.adapter for cursor in cursors])
        self._graph_stats.count("draft", size, rows)
        with self._graph_stats.span("draft"):
            states, best = graph((rows, size))
        self._copy_in(0, states, 0, rows)
        for cursor, ids in zip(cursors, self._ops.download(best)()[0], strict=False):
            # A head whose logits are NaN gives no token, and any draft will do in its place.
            cursor.token = self._head.token_ids[max(ids[0], 0)]
            cursor.results.append(SampledToken(cursor.token))
            cursor.index += 1
            cursor.position = [max(cursor.position) + 1] * MROPE_AXES

    def _row_of(self, cursor: Cursor) -> Chunk:
        token, position = np.array([cursor.token], np.int32), np.array([cursor.position], np.int32)
        request_id, pages = cursor.chunk.request_id, cursor.chunk.page_tables[self._group]
        return Chunk(request_id, cursor.index, token, position, (pages,), [], [], is_decode=True)
