"""A fake runner whose tokens hash the whole context in its KV pages, so any mix-up shows.

Its sliding windows and recurrent states must agree with that context in every chunk.
"""

import zlib
from dataclasses import replace

import numpy as np

from vlm_server.encoders.geometry import Grid
from vlm_server.engine.core import Engine
from vlm_server.kernels.specs import FullAttentionCache, RecurrentStateCache, SlidingWindowCache
from vlm_server.settings.limits import CacheGroup, Limits
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import Prompt, Request, SampledToken, Span
from vlm_server.types.sampling import SamplingParams
from vlm_server.types.step import EMPTY_SLOT, MAX_SNAPSHOTS_PER_CHUNK, PADDING_PAGE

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
    while len(answer) < request.max_tokens and request.stop_token_ids.isdisjoint(answer[-1:]):
        answer.append(next_token(meanings + answer))
    return answer


class ToyModel:
    """A runner with a fake clock, `now`.

    A decode step takes 1, plus `row_time` for each row after the first. Prefill and encoding take
    what `limits.costs` says.
    """

    PIECE_TOKENS = 5  # longer prefill chunks are split, as at a runner's largest bucket

    def __init__(self, limits, row_time=0):
        self.limits, self.slots, self.features, self.plans = limits, {}, set(), []
        self.encoder_batch, self.done, self.now, self.row_time = [], 0, 0, row_time
        self.states = {EMPTY_SLOT: []}  # a state is the list of all that it has taken in
        self.head_slots = {}  # a draft head's cache, which holds the token after each
        groups = [*enumerate(limits.paged_groups)]
        self.full = [n for n, group in groups if isinstance(group.spec, FullAttentionCache)]
        self.windows = {n: group.spec.window for n, group in groups if n not in self.full}

    def engine(self, with_clock=False):
        return Engine(self.limits, self.launch, (lambda: self.now) if with_clock else None)

    def launch(self, plan):
        limits = self.limits
        self.plans.append(plan)
        assert len(plan.chunks) <= limits.max_num_seqs
        rows = sum(len(chunk.token_ids) for chunk in plan.chunks if chunk.is_decode)
        if plan.tokens > limits.max_num_batched_tokens:
            (prefill,) = (chunk for chunk in plan.chunks if not chunk.is_decode)
            (span,) = prefill.spans
            assert limits.bidirectional_spans
            assert span.offset <= prefill.start < prefill.end == span.end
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
            if limits.bidirectional_spans:
                assert all(span.end <= chunk.end for span in chunk.spans)
            for index, token in enumerate(tokens, chunk.start):
                for group in range(len(chunk.page_tables)):
                    self.slots[self._slot(chunk, group, index)] = meaning(token, index, chunk.spans)
        for chunk in plan.chunks:
            self._check_windows(chunk)
        if limits.num_state_slots:
            self._run_states(plan.chunks)
        self.results = results = [
            [
                self._sample(chunk, last)
                for last in range(chunk.end - len(chunk.sampling_rows), chunk.end)
            ]
            for chunk in plan.chunks
        ]
        for chunk, sampled in zip(plan.chunks, results, strict=True):
            sampled += self._draft(chunk, sampled) if limits.has_draft_head else []
        return lambda: results

    def _draft(self, chunk, sampled):
        """Fills and checks a head's cache as the runner would. The head always drafts 1."""
        slots = [self._slot(chunk, self.full[0], n) for n in range(max(chunk.end, chunk.draft_end))]
        following = [*chunk.token_ids[1:], chunk.next_token]
        self.head_slots |= zip(slots[chunk.start : chunk.end], following, strict=True)
        if not chunk.draft_end:
            return []
        last = chunk.end - 1 - chunk.num_draft_tokens
        for token in sampled:
            is_accepted = self.head_slots[slots[last]] == token.token_id
            self.head_slots[slots[last]] = token.token_id
            if not is_accepted:
                break
            last += 1
        for index in range(last):
            after = self._read(chunk, index + 1)
            assert self.head_slots[slots[index]] == (after if type(after) is int else PLACEHOLDER)
        count = min(self.limits.num_speculative_tokens, chunk.draft_end - last)
        self.head_slots |= dict.fromkeys(slots[last + 1 : last + count], 1)
        return [SampledToken(1)] * count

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

    def _check_windows(self, chunk):
        for group, window in self.windows.items():
            for index in range(max(0, chunk.start + 1 - window), chunk.end):
                assert self.slots[self._slot(chunk, group, index)] == self._read(chunk, index)

    def _run_states(self, chunks):
        saved = [save.slot for chunk in chunks for save in chunk.state_saves]
        assert len(saved) == len(set(saved))
        assert all(EMPTY_SLOT < slot < self.limits.num_state_slots for slot in saved)
        for chunk in chunks:
            own = [save.slot for save in chunk.state_saves]
            assert chunk.state_slot in own or chunk.state_slot not in saved
            context = [self._read(chunk, index) for index in range(chunk.end)]
            for piece in [chunk] if chunk.is_decode else self._pieces(chunk):
                assert self.states[piece.state_slot] == context[: piece.start]
                ends = [save.end for save in piece.state_saves]
                rows = range(piece.start + 1, piece.end + 1)
                assert ends == [end for end in rows if piece.is_decode or end in (*ends, piece.end)]
                assert piece.is_decode or len(ends) <= 1 + MAX_SNAPSHOTS_PER_CHUNK
                self.states |= {slot: context[:end] for end, slot in piece.state_saves}

    def _pieces(self, chunk):
        for start in range(chunk.start, chunk.end, self.PIECE_TOKENS):
            yield chunk.piece(start, min(start + self.PIECE_TOKENS, chunk.end))

    def _read(self, chunk, index):
        """Returns what is stored for a token, which must be the same in every full group."""
        (stored,) = {self.slots[self._slot(chunk, group, index)] for group in self.full}
        return stored

    def _slot(self, chunk, group, index):
        entry, offset = divmod(index, self.limits.page_size)
        page = chunk.page_tables[group][entry]
        assert PADDING_PAGE < page < self.limits.cache_groups[group].num_pages
        return group, page, offset


def toy_limits(*args, num_pages, **limits):
    """Returns Limits with one cache group, or with one for each number in a list of `num_pages`."""
    sizes = [num_pages] if isinstance(num_pages, int) else num_pages
    groups = tuple(CacheGroup(FullAttentionCache(1, 1 + n), size) for n, size in enumerate(sizes))
    return Limits(*args, cache_groups=groups, **limits)


def with_window(limits, window, spare_pages, two_way=False):
    """Puts a sliding group first, with `spare_pages` more than the least that it needs."""
    spec = SlidingWindowCache(1, 1, window, two_way)
    group = CacheGroup(spec, 1 + limits.pages_per_sequence(spec) + spare_pages)
    return replace(limits, cache_groups=(group, *limits.cache_groups))


def with_states(limits, spare_slots):
    """Adds a recurrent group, with `spare_slots` more than the least that it needs."""
    spec = RecurrentStateCache(1, 1, 1, 1, 1)
    group = CacheGroup(spec, 1 + limits.pages_per_sequence(spec) + spare_slots)
    return replace(limits, cache_groups=(*limits.cache_groups, group))


def run(engine, *requests):
    """Runs requests to their ends, checks their tokens, and returns their prefix-cache hits."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.scheduler.add(request)
    while engine.scheduler.has_work:
        for output in engine.step():
            outputs[output.request_id].append(output)
    for request in requests:
        assert [each.sampled.token_id for each in outputs[request.id]] == expected_answer(request)
    return [each[0].cached_tokens for each in outputs.values()]


def endless(request):
    return replace(request, stop_token_ids=frozenset())


def make_request(request_id, pieces, max_tokens=3, salt=b"", later_turns=0):
    """A piece is a token id, or an image's digest, whose length is its count of tokens.

    STOP ends a turn, and `later_turns` of them follow the user's last one.
    """
    ids, spans = [], []
    for piece in pieces:
        if isinstance(piece, bytes):
            spans.append(Span(len(ids), Grid(2, 2 * len(piece), 2), piece))
        ids += [PLACEHOLDER] * len(piece) if isinstance(piece, bytes) else [piece]
    pixels = {span.digest: np.empty(0) for span in spans}
    prompt = Prompt(
        np.array(ids, np.int32), text_positions(0, len(ids)), tuple(spans), salt, pixels
    )
    ends = [n for n, token in enumerate(ids, 1) if token == STOP]
    turns = {"last_turn_end": ends[-1] if ends else 0}
    turns["last_query_end"] = ends[-1 - later_turns] if 0 < later_turns < len(ends) else 0
    prompt = replace(prompt, media_ends=tuple(span.end for span in spans), **turns)
    return Request(request_id, prompt, SamplingParams(), max_tokens, frozenset([STOP]))
