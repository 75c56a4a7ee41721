"""A fake runner whose tokens hash the whole context in its KV pages, so any mix-up shows."""

import zlib

import numpy as np

from vlm_server.encoders.geometry import Grid
from vlm_server.engine.core import Engine
from vlm_server.kernels.specs import FullAttentionCache
from vlm_server.settings.limits import CacheGroup, Limits
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import Prompt, Request, SampledToken, Span
from vlm_server.types.sampling import SamplingParams
from vlm_server.types.step import PADDING_PAGE

PLACEHOLDER, STOP, VOCAB = 99, 0, 23


def meaning(token_id, index, spans):
    """Returns what a real model would embed at an index: an image's row, or else the token."""
    for span in spans:
        if span.offset <= index < span.end:
            return span.digest, index - span.offset
    return int(token_id)


def next_token(meanings):
    """Hashes a context into a token. It is often 1, so that some draft tokens are accepted."""
    number = zlib.crc32(repr(meanings).encode())
    return number % VOCAB if number % 7 < 3 else 1


def expected_answer(request):
    prompt, answer = request.prompt, []
    meanings = [meaning(token, n, prompt.spans) for n, token in enumerate(prompt.token_ids)]
    while len(answer) < request.max_tokens and STOP not in answer:
        answer.append(next_token(meanings + answer))
    return answer


class ToyModel:
    """On its clock a decode takes 1, plus `row_time` per further row, and other work its cost."""

    def __init__(self, limits, row_time=0):
        self.limits, self.slots, self.features, self.plans = limits, {}, set(), []
        self.encoder_batch, self.done, self.now, self.row_time = [], 0, 0, row_time

    def engine(self, paced=False):
        return Engine(self.limits, self.launch, (lambda: self.now) if paced else None)

    def launch(self, plan):
        limits = self.limits
        self.plans.append(plan)
        assert len(plan.chunks) <= limits.max_num_seqs
        assert plan.tokens <= limits.max_num_batched_tokens
        rows = sum(len(chunk.token_ids) for chunk in plan.chunks if chunk.is_decode)
        assert rows <= limits.max_decode_rows
        self._encode(plan)
        for digest in plan.evict:
            self.features.remove(digest)
        self.now += rows and 1 + self.row_time * (rows - 1)
        for chunk in plan.chunks:
            assert chunk.sampling_rows or limits.chunked_prefill
            assert {span.digest for span in chunk.spans} <= self.features
            self.now += 0 if chunk.is_decode else limits.costs.of_tokens(chunk.start, chunk.end)
            ahead = chunk.source_chunk is not None
            tokens = [self.results[chunk.source_chunk][0].token_id] if ahead else chunk.token_ids
            for index, token in enumerate(tokens, chunk.start):
                for slot in self._slots(chunk, index):
                    self.slots[slot] = meaning(token, index, chunk.spans)
        self.results = results = [
            [
                self._sample(chunk, last)
                for last in range(chunk.end - len(chunk.sampling_rows), chunk.end)
            ]
            for chunk in plan.chunks
        ]
        return lambda: results

    def _sample(self, chunk, last):
        return SampledToken(next_token([self._read(chunk, n) for n in range(last + 1)]))

    def _encode(self, plan):
        limits = self.limits
        if limits.chunked_prefill and len(plan.encode) > limits.num_encoders:
            assert (
                sum(v.grid.patches for v in plan.encode)
                <= limits.num_encoders * limits.encoder_batch_patches
            )
        if plan.encode:
            self.encoder_batch, self.done = plan.encode, 0
            assert self.features.isdisjoint(view.digest for view in plan.encode)
        if plan.encode_until:
            assert self.done < plan.encode_until <= 1
            work = sum(limits.costs.of_view(view.grid.patches) for view in self.encoder_batch)
            self.now += work * (plan.encode_until - self.done)
            self.done = plan.encode_until
            self.features |= {view.digest for view in self.encoder_batch if self.done == 1}

    def _read(self, chunk, index):
        """Returns what is stored for a token, which must be the same in every cache group."""
        (stored,) = {self.slots[slot] for slot in self._slots(chunk, index)}
        return stored

    def _slots(self, chunk, index):
        page, offset = divmod(index, self.limits.page_size)
        for group, table in zip(self.limits.cache_groups, chunk.page_tables, strict=True):
            assert PADDING_PAGE < table[page] < group.num_pages
            yield group, table[page], offset


def toy_limits(*args, num_pages, **limits):
    """Returns Limits with one cache group, or with one for each number in a list of `num_pages`."""
    sizes = [num_pages] if isinstance(num_pages, int) else num_pages
    groups = tuple(CacheGroup(FullAttentionCache(1, 1 + n), size) for n, size in enumerate(sizes))
    return Limits(*args, cache_groups=groups, **limits)


def make_request(request_id, pieces, max_tokens=3, salt=b""):
    """A piece is a token id, or an image's digest, whose length is its count of tokens."""
    ids, spans = [], []
    for piece in pieces:
        if isinstance(piece, bytes):
            spans.append(Span(len(ids), Grid(2, 2 * len(piece), 2), piece))
        ids += [PLACEHOLDER] * len(piece) if isinstance(piece, bytes) else [piece]
    pixels = {span.digest: np.empty(0) for span in spans}
    prompt = Prompt(
        np.array(ids, np.int32), text_positions(0, len(ids)), tuple(spans), salt, pixels
    )
    return Request(request_id, prompt, SamplingParams(), max_tokens, frozenset([STOP]))
