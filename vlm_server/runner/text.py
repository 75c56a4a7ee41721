"""Pads chunks into buckets and runs the decoder's prefill and decode graphs over them."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from vlm_server.kernels.graph import BoundGraph
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.batches import BatchBuffers
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.settings.buckets import smallest_bucket
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.types.step import Chunk

Features = Mapping[bytes, Tensor]
HiddenRows = tuple[Tensor, int, int]  # a graph's rows, and where those for draws begin and end


class TextGraphs:
    """Prefill takes many tokens of one sequence; decode takes one token of many."""

    def __init__(
        self, decoder: Decoder, deployment: Deployment, additions: int, graph_stats: GraphStats
    ) -> None:
        limits, buckets = deployment.limits, deployment.buckets
        ops, config = decoder.ops, decoder.config
        self._buckets, self._graph_stats = buckets, graph_stats
        self._contexts = buckets.contexts(ops.pads_context)
        # All zero between runs, so rows of text cost nothing.
        self._zeros, *self._additions = (
            ops.zeros(buckets.prefill[-1], config.hidden_size, dtype=ops.activation_dtype)
            for _ in range(1 + additions)
        )
        kv_heads = config.kv_heads_per_rank(decoder.shard.tp_size)
        kv_dtype = getattr(torch, deployment.kv_dtype)
        caches = [
            ops.new_kv_cache(
                limits.num_pages, kv_heads, limits.page_size, config.head_dim, kv_dtype
            )
            for _ in range(config.num_layers)
        ]

        def compiled(
            sequences: int, tokens: int, context: int, *additions: Tensor
        ) -> tuple[BatchBuffers, BoundGraph]:
            shape = sequences, tokens, context, limits
            buffers = BatchBuffers(ops, *shape, decoder.vocab_slice)
            inputs = buffers.batch, *additions
            return buffers, ops.compile(partial(decoder.forward, caches), *inputs).bind(*inputs)

        self._prefill = {
            (size, context): compiled(1, size, context, *(x[:size] for x in self._additions))
            for size, context in buckets.prefill_shapes(ops.pads_context)
        }
        self._decode = {
            (size, context): compiled(size, 1, context)
            for size, context in buckets.decode_shapes(ops.pads_context)
        }

    def forward(
        self, chunks: list[Chunk], features: Features, drawn: Tensor
    ) -> Iterator[HiddenRows]:
        """Hidden states for the chunks' draws, each valid until the next is asked for."""
        answers = [chunk for chunk in chunks if chunk.is_decode]
        if answers:
            yield self._run_decode(answers, drawn)
        for whole in chunks[len(answers) :]:
            for start, end in self._buckets.prefill_pieces(whole.start, whole.end):
                hidden = self._run_prefill(whole.piece(start, end), features)
                yield hidden, max(0, whole.end - len(whole.sampling_rows) - start), end - start

    def _run_decode(self, chunks: list[Chunk], drawn: Tensor) -> HiddenRows:
        rows = sum(1 + chunk.num_draft_tokens for chunk in chunks)
        size = smallest_bucket(self._buckets.decode, rows)
        buffers, graph = self._decode[
            size, smallest_bucket(self._contexts, max(each.end for each in chunks))
        ]
        self._graph_stats.count("decode", size, rows)
        buffers.fill_decode(chunks, drawn)
        with self._graph_stats.span("decode"):
            return graph((rows, size)), 0, rows

    def _run_prefill(self, chunk: Chunk, features: Features) -> Tensor:
        start, count = chunk.start, len(chunk.token_ids)
        size = smallest_bucket(self._buckets.prefill, count)
        buffers, graph = self._prefill[size, smallest_bucket(self._contexts, chunk.end)]
        self._graph_stats.count("prefill", size, count)
        buffers.fill_prefill(chunk)
        written = []
        for span in chunk.spans:
            first, last = max(span.offset, start), min(span.end, chunk.end)
            for addition, own in zip(self._additions, features[span.digest], strict=True):
                written.append(addition[first - start : last - start])
                written[-1].copy_(own[first - span.offset : last - span.offset])
        with self._graph_stats.span("prefill"):
            hidden: Tensor = graph((count, size))
        for rows in written:
            rows.copy_(self._zeros[: len(rows)])
        return hidden
