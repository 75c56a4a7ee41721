"""Pads chunks into buckets and runs the decoder's prefill and decode graphs over them."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.graph import Graph
from vlm_server.settings.buckets import Buckets, fit
from vlm_server.settings.limits import Limits
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.text_decoder.decoder import Batch, Decoder
from vlm_server.text_decoder.positions import AXES
from vlm_server.types.step import PADDING_PAGE, Chunk

Features = Mapping[bytes, list[Tensor]]


class TextGraphs:
    """Prefill takes many tokens of one sequence; decode takes one token of many."""

    def __init__(
        self,
        decoder: Decoder,
        config: DecoderConfig,
        limits: Limits,
        buckets: Buckets,
        additions: int,
    ) -> None:
        ops = decoder.ops
        self._buckets = buckets
        self._page_size = limits.page_size
        self._additions = additions
        self._zeros = partial(torch.zeros, dtype=ops.activation_dtype)
        self._width = config.width
        self.contexts = buckets.context if ops.pads_context else buckets.context[-1:]
        caches = [
            ops.new_kv_cache(limits.pages, config.kv_heads, limits.page_size, config.head_dim)
            for _ in range(config.layers)
        ]
        forward = partial(decoder.forward, caches)
        self._prefill: dict[tuple[int, int], Graph] = {}
        self._decode: dict[tuple[int, int], Graph] = {}
        for context in self.contexts:
            for size in buckets.prefill:
                given = [self._zeros(size, self._width, device="meta") for _ in range(additions)]
                batch = self._batch([], 1, size, context)
                self._prefill[size, context] = ops.compile(forward, batch, *given)
            for size in buckets.decode:
                self._decode[size, context] = ops.compile(
                    forward, self._batch([], size, 1, context)
                )

    def forward(self, chunks: list[Chunk], features: Features) -> dict[int, Tensor]:
        """The hidden state of each chunk's last token, by request."""
        last_rows, singles = {}, []
        for chunk in chunks:
            if len(chunk.token_ids) == 1 and not chunk.spans:
                singles.append(chunk)
            else:
                last_rows[chunk.request_id] = self._run_prefill(chunk, features)
        if singles:
            hidden = self._run_decode(singles)
            last_rows.update((chunk.request_id, hidden[row]) for row, chunk in enumerate(singles))
        return last_rows

    def _run_decode(self, chunks: list[Chunk]) -> Tensor:
        size = fit(self._buckets.decode, len(chunks))
        context = fit(self.contexts, max(chunk.end for chunk in chunks))
        batch = self._batch(chunks, size, 1, context)
        hidden: Tensor = self._decode[size, context](batch, filled=(len(chunks), size))
        return hidden

    def _run_prefill(self, chunk: Chunk, features: Features) -> Tensor:
        count = len(chunk.token_ids)
        size, context = fit(self._buckets.prefill, count), fit(self.contexts, chunk.end)
        batch = self._batch([chunk], 1, size, context)
        additions = [self._zeros(size, self._width) for _ in range(self._additions)]
        for span in chunk.spans:
            first, last = max(span.offset, chunk.start), min(span.end, chunk.end)
            rows = slice(first - chunk.start, last - chunk.start)
            batch.token_shares[rows] = 0
            for addition, source in zip(additions, features[span.digest], strict=True):
                addition[rows] = source[first - span.offset : last - span.offset]
        hidden: Tensor = self._prefill[size, context](batch, *additions, filled=(count, size))
        return hidden[count - 1]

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
        arrays = token_ids, np.ones((rows, 1), np.float32), positions, slots, page_table, starts
        return Batch(*map(torch.from_numpy, arrays))
