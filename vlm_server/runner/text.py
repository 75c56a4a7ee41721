"""Pads chunks into buckets and runs the decoder's prefill and decode graphs over them."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlm_server.families.deployment import Deployment
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.runner.tally import Tally
from vlm_server.settings.buckets import fit
from vlm_server.text_decoder.decoder import Batch, Decoder
from vlm_server.text_decoder.positions import AXES
from vlm_server.types.step import PADDING_PAGE, Chunk

Features = Mapping[bytes, Tensor]


class TextGraphs:
    """Prefill takes many tokens of one sequence; decode takes one token of many."""

    def __init__(
        self, decoder: Decoder, deployment: Deployment, additions: int, tally: Tally
    ) -> None:
        limits, buckets = deployment.limits, deployment.buckets
        self._tally = tally
        ops, config = decoder.ops, decoder.config
        self._buckets = buckets
        self._contexts = buckets.contexts(ops.pads_context)
        self._page_size = limits.page_size
        self._own_vocab = decoder.own_vocab
        # All zero between runs, so rows of text cost nothing.
        shape = additions, buckets.prefill[-1], config.width
        self._additions = lazy_zeros(*shape, dtype=ops.activation_dtype)
        kv_heads = config.kv_heads_per_rank(decoder.shard.count)
        kv_dtype = getattr(torch, deployment.kv_dtype)
        caches = [
            ops.new_kv_cache(limits.pages, kv_heads, limits.page_size, config.head_dim, kv_dtype)
            for _ in range(config.layers)
        ]

        def compiled(sequences: int, tokens: int, context: int, *additions: Tensor) -> Graph:
            batch = self._batch([], sequences, tokens, context)
            return ops.compile(partial(decoder.forward, caches), batch, *additions)

        self._prefill = {
            (size, context): compiled(1, size, context, *self._additions[:, :size])
            for size, context in buckets.prefill_shapes(ops.pads_context)
        }
        self._decode = {
            (size, context): compiled(size, 1, context)
            for size, context in buckets.decode_shapes(ops.pads_context)
        }

    def forward(self, chunks: list[Chunk], features: Features) -> dict[int, list[Tensor]]:
        """By request, the hidden state for each of the chunk's draws."""
        states: dict[int, list[Tensor]] = {}
        singles: list[Chunk] = []
        for chunk in chunks:
            rows = states[chunk.request_id] = []
            if chunk.is_decode:  # a guess takes a row, as if it were another sequence's token
                singles += (chunk.piece(at, at + 1) for at in range(chunk.start, chunk.end))
                continue
            for start, end in self._buckets.prefill_pieces(chunk.start, chunk.end):
                hidden = self._run_prefill(chunk.piece(start, end), features)
                rows += hidden[max(0, chunk.end - len(chunk.draws) - start) : end - start].clone()
        if singles:
            hidden = self._run_decode(singles)
            for row, chunk in enumerate(singles):
                states[chunk.request_id].append(hidden[row])
        return states

    def _run_decode(self, chunks: list[Chunk]) -> Tensor:
        size = fit(self._buckets.decode, len(chunks))
        context = fit(self._contexts, max(chunk.end for chunk in chunks))
        self._tally.count("decode", size, len(chunks))
        batch = self._batch(chunks, size, 1, context)
        hidden: Tensor = self._decode[size, context](batch, filled=(len(chunks), size))
        return hidden

    def _run_prefill(self, chunk: Chunk, features: Features) -> Tensor:
        count = len(chunk.token_ids)
        size, context = fit(self._buckets.prefill, count), fit(self._contexts, chunk.end)
        self._tally.count("prefill", size, count)
        batch, additions = self._batch([chunk], 1, size, context), self._additions[:, :size]
        for span in chunk.spans:
            first, last = max(span.offset, chunk.start), min(span.end, chunk.end)
            rows = slice(first - chunk.start, last - chunk.start)
            batch.token_shares[rows] = 0
            additions[:, rows] = features[span.digest][:, first - span.offset : last - span.offset]
        hidden: Tensor = self._prefill[size, context](batch, *additions, filled=(count, size))
        if chunk.spans:
            additions[:, :count] = 0
        return hidden

    def _batch(self, chunks: list[Chunk], sequences: int, tokens: int, context: int) -> Batch:
        page_size, rows = self._page_size, sequences * tokens
        table_width = math.ceil(context / page_size)
        token_ids = np.zeros((rows, 1), np.int32)
        positions = np.zeros((rows, AXES), np.int32)
        slots = np.full(rows, PADDING_PAGE * page_size, np.int32)
        page_table = np.full((sequences, table_width), PADDING_PAGE, np.int32)
        starts = np.zeros(sequences, np.int32)
        for index, chunk in enumerate(chunks):
            own = slice(index * tokens, index * tokens + len(chunk.token_ids))
            pages = chunk.pages[:table_width]
            page_table[index, : len(pages)] = pages
            page, offset = np.divmod(np.arange(chunk.start, chunk.end), page_size)
            slots[own] = page_table[index, page] * page_size + offset
            token_ids[own, 0] = chunk.token_ids
            positions[own] = chunk.positions
            starts[index] = chunk.start
        token_ids -= self._own_vocab.start
        held = (token_ids >= 0) & (token_ids < self._own_vocab.length)
        arrays = token_ids * held, held.astype(np.float32), positions, slots, page_table, starts
        return Batch(*map(torch.from_numpy, arrays))
