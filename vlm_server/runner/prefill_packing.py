"""Decides which of a step's chunks share a prefill graph."""

from collections.abc import Iterator

from vlm_server.kernels.backend import Backend
from vlm_server.settings.buckets import Buckets, smallest_bucket, smallest_bucket_or_largest
from vlm_server.settings.limits import Limits
from vlm_server.types.step import Chunk

# Where the context is padded, each row pays for the keys of every sequence in its pack. So a pack
# ends at the context bucket that holds this many keys.
MAX_SHARED_KEYS = 512
# A GPU reads the weights in about the time that it computes this many rows. So saving one graph
# is worth that much padding.
GPU_ROWS_PER_GRAPH = 256
NEURON_ROWS_PER_GRAPH = 256  # the same estimate for Trainium


class PrefillPacker:
    """Packs neighbouring chunks together, so that the weights are read once for all of them."""

    def __init__(self, ops: Backend, buckets: Buckets, limits: Limits) -> None:
        self._buckets, self._page_size = buckets, limits.page_size
        self._pads_context, self._skips_padding_rows = ops.pads_context, ops.skips_padding_rows
        self._rows_per_graph = GPU_ROWS_PER_GRAPH if ops.is_gpu else 0
        self._bidirectional_spans = limits.bidirectional_spans
        self._never_shares = ops.max_prefill_seqs == 1
        self.max_seqs = min(limits.max_num_seqs, ops.max_prefill_seqs or limits.max_num_seqs)
        shared_keys = min(buckets.prefill[-1], MAX_SHARED_KEYS)
        self._max_shared_context = smallest_bucket_or_largest(buckets.context, shared_keys)

    def pack(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """Yields the chunks of each graph in order, after splitting those that fit no bucket.

        The decode chunks stay together: they join the first prefill, or are a pack of their own.
        """
        decodes = [chunk for chunk in chunks if chunk.is_decode]
        units = [decodes] if decodes else []
        units += ([piece] for chunk in chunks[len(decodes) :] for piece in self._split(chunk))
        while units:
            count = self._count_that_share(units)
            yield [chunk for unit in units[:count] for chunk in unit]
            del units[:count]

    def context_of(self, chunks: list[Chunk]) -> int:
        """Returns the context length that the graph of a pack must have."""
        if not self._pads_context:
            return max(chunk.end for chunk in chunks)
        # The sequences' pages are concatenated, so each context but the last fills whole pages.
        return sum(c.end + -c.end % self._page_size for c in chunks[:-1]) + chunks[-1].end

    def _count_that_share(self, units: list[list[Chunk]]) -> int:
        """Returns how many units, from the start of the list, run together in one graph.

        A unit is either all the decode chunks or one prefill chunk.
        """
        sizes, pack = self._buckets.prefill, list[Chunk]()
        best, rows, cost_apart = 1, 0, -self._rows_per_graph
        for count, unit in enumerate(units, 1):
            unit_rows = sum(len(chunk.token_ids) for chunk in unit)
            pack += unit
            rows += unit_rows
            is_too_long = self._pads_context and self.context_of(pack) > self._max_shared_context
            if is_too_long or rows > sizes[-1] or len(pack) > self.max_seqs:
                break
            cost_apart += smallest_bucket(sizes, unit_rows) + self._rows_per_graph
            # Where padding rows cost time, pack the units only if their shared bucket costs no
            # more than their separate graphs together. One extra row can double the bucket.
            if self._skips_padding_rows or smallest_bucket(sizes, rows) <= cost_apart:
                best = count
        return best

    def _split(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields pieces that fit the largest bucket, each with the sampling rows of its tokens.

        Neighbouring pieces are together larger than that bucket, so they never share a graph. Where
        no graph is ever shared, smaller pieces may save padding.
        """
        first_sampled = chunk.end - len(chunk.sampling_rows)
        spans = [(span.offset, span.end) for span in chunk.spans if self._bidirectional_spans]
        size = self._cheapest_piece(len(chunk.token_ids)) if self._never_shares and not spans else 0
        for start, end in self._buckets.prefill_pieces(chunk.start, chunk.end, spans, size):
            sampled = slice(max(0, start - first_sampled), max(0, end - first_sampled))
            yield chunk.piece(start, end)._replace(sampling_rows=chunk.sampling_rows[sampled])

    def _cheapest_piece(self, rows: int) -> int:
        """Returns the bucket to cut the rows by. For 1,100, 512 + 512 + 128 beats 2,048."""
        sizes = self._buckets.prefill

        def cost(size: int) -> int:
            count, rest = divmod(rows - 1, size)
            padded = count * size + smallest_bucket(sizes, rest + 1)
            return padded + count * NEURON_ROWS_PER_GRAPH

        return min(reversed(sizes), key=cost)
