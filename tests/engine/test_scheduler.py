"""The scheduler against a model whose every token depends on all that its pages hold."""

import random
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from vlm_server.encoders.geometry import Grid
from vlm_server.engine.core import Engine
from vlm_server.settings.limits import Costs, Limits
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import Pixels, Prompt, Request, Sampled, Span
from vlm_server.types.sampling import SamplingParams
from vlm_server.types.step import PADDING_PAGE

PLACEHOLDER, STOP, VOCAB = 99, 0, 23


def meaning(token_id, index, spans):
    """What a real model would embed: an image's row, or else the token."""
    for span in spans:
        if span.offset <= index < span.end:
            return span.digest, index - span.offset
    return int(token_id)


def next_token(meanings):
    """Often one of a few, so that guesses have a chance."""
    number = zlib.crc32(repr(meanings).encode())
    return number % VOCAB if number % 7 < 3 else 1


def right_answer(request):
    prompt, answer = request.prompt, []
    meanings = [meaning(token, n, prompt.spans) for n, token in enumerate(prompt.token_ids)]
    while len(answer) < request.max_tokens and STOP not in answer:
        answer.append(next_token(meanings + answer))
    return answer


class Model:
    """Its clock counts a decode step as 1, and the rest as `costs` says."""

    def __init__(self, limits):
        self.limits, self.slots, self.features, self.plans = limits, {}, set(), []
        self.round, self.done, self.now = [], 0, 0

    def engine(self, paced=False):
        return Engine(self.limits, self.run, (lambda: self.now) if paced else None)

    def run(self, plan):
        limits = self.limits
        self.plans.append(plan)
        assert len(plan.chunks) <= limits.sequences
        assert plan.tokens <= limits.step_tokens
        assert sum(len(c.token_ids) for c in plan.chunks if c.is_decode) <= limits.decode_rows
        self._encode(plan)
        for digest in plan.evict:
            self.features.remove(digest)
        self.now += any(chunk.is_decode for chunk in plan.chunks)
        for chunk in plan.chunks:
            assert chunk.draws or limits.chunked_prefill
            assert {span.digest for span in chunk.spans} <= self.features
            self.now += 0 if chunk.is_decode else limits.costs.of_tokens(chunk.start, chunk.end)
            for index, token in enumerate(chunk.token_ids, chunk.start):
                self.slots[self._slot(chunk, index)] = meaning(token, index, chunk.spans)
        return [
            [
                Sampled(next_token([self.slots[self._slot(chunk, n)] for n in range(last + 1)]))
                for last in range(chunk.end - len(chunk.draws), chunk.end)
            ]
            for chunk in plan.chunks
        ]

    def _encode(self, plan):
        limits = self.limits
        if limits.chunked_prefill and len(plan.encode) > limits.encoders:
            assert sum(v.grid.patches for v in plan.encode) <= limits.encoders * limits.step_patches
        if plan.encode:
            self.round, self.done = plan.encode, 0
            assert self.features.isdisjoint(view.digest for view in plan.encode)
        if plan.encode_until:
            assert self.done < plan.encode_until <= 1
            work = sum(limits.costs.of_view(view.grid.patches) for view in self.round)
            self.now += work * (plan.encode_until - self.done)
            self.done = plan.encode_until
            self.features |= {view.digest for view in self.round if self.done == 1}

    def _slot(self, chunk, index):
        return chunk.pages[index // self.limits.page_size], index % self.limits.page_size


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


def random_limits(dice):
    page_size, chunked = dice.choice([1, 2, 4, 8]), dice.random() < 0.8
    return Limits(
        context=64,
        sequences=dice.randint(1, 8),
        step_tokens=dice.randint(1, 30) if chunked else 64,
        page_size=page_size,
        pages=1 + 64 // page_size + dice.choice([0, 3, 40]),
        prefix_caching=dice.random() < 0.8,
        chunked_prefill=chunked,
        encoders=dice.choice([1, 1, 3]),
        step_patches=dice.choice([8, 40]),
        encoder_cache_tokens=dice.choice([0, 10, 100]),
        guesses=dice.choice([0, 0, 1, 4]),
        lookup_lengths=(1, 3),
        costs=Costs(token=dice.choice([1, 5]), patch=dice.choice([1, 3])),
    )


def check_pages(scheduler):
    pool, size, running = scheduler.pool, scheduler.limits.page_size, scheduler.running.values()
    held = Counter(page for sequence in running for page in sequence.pages)
    assert held == pool.holders
    assert sorted([PADDING_PAGE, *held, *pool.idle, *pool.free]) == [*range(scheduler.limits.pages)]
    for sequence in running:
        assert all(held[page] == 1 for page in sequence.pages[sequence.computed // size :])
    assert not any(sequence.pages for sequence in scheduler.waiting.values())


def test_random_traffic_leaks_nothing_mixes_nothing_and_ends():
    happened = Counter()
    for seed in range(300):
        dice = random.Random(seed)
        limits = random_limits(dice)
        model = Model(limits)
        engine = model.engine(paced=dice.random() < 0.7)
        pieces = [1, 1, 1, 2, b"aaa", b"bbb", b"ccccccc"]
        opening = dice.choices(pieces, k=3)
        requests = [
            make_request(n, opening[: dice.randint(1, 3)] + dice.choices(pieces, k=2), n + 1)
            for n in dice.sample(range(28), 14)
        ]
        answers, ended, cancelled, arriving = {}, set(), set(), list(requests)
        while arriving or engine.scheduler.has_work or engine.scheduler.lacking_pixels:
            while arriving and dice.random() < 0.5:
                request = arriving.pop()
                bare = replace(request, prompt=replace(request.prompt, patches={}))
                engine.scheduler.add(bare if dice.random() < 0.3 else request)
                answers[request.id] = []
            for request in requests:
                if request.id in engine.scheduler.lacking_pixels and dice.random() < 0.5:
                    engine.scheduler.supply(Pixels(request.id, request.prompt.patches))
                    happened["pixels sent late"] += 1
            if answers and dice.random() < 0.03:
                cancelled.add(victim := dice.choice(list(answers)))
                engine.scheduler.remove(victim)
            for progress in engine.step() if engine.scheduler.has_work else ():
                assert progress.request_id not in ended | cancelled
                answers[progress.request_id].append(progress.sampled.token_id)
                ended |= {progress.request_id} if progress.finish_reason else set()
                happened["cache hits"] += bool(progress.cached_tokens)
            check_pages(engine.scheduler)
            assert len(model.plans) < 5000, f"seed {seed} does not end"

        assert ended | cancelled == answers.keys()
        for request in requests:
            ours, right = answers[request.id], right_answer(request)
            assert ours == (right if request.id in ended else right[: len(ours)]), f"seed {seed}"
        happened["preemptions"] += engine.scheduler.totals["preemptions"]
        happened["right guesses"] += (right := engine.scheduler.totals["accepted_tokens"])
        happened["wrong guesses"] += engine.scheduler.totals["draft_tokens"] - right
        happened["paused rounds"] += sum(0 < plan.encode_until < 1 for plan in model.plans)
        happened["evictions"] += sum(len(plan.evict) for plan in model.plans)
        happened["cancellations"] += len(cancelled - ended)
    assert min(happened.values()) > 50, happened


@pytest.mark.parametrize(
    ("second", "salt", "cached", "encoded"),
    [
        ([1, 2, b"aaaa", 3, 4, 5], b"", 8, []),
        ([1, 2, b"aaaa", 3, 4], b"", 6, []),
        ([1, 2, b"bbbb", 3, 4, 5], b"", 2, [b"bbbb"]),
        ([7, 2, b"aaaa", 3, 4, 5], b"", 0, []),
        ([1, 2, 3], b"other", 0, []),
    ],
)
def test_what_a_second_request_reuses(second, salt, cached, encoded):
    limits = Limits(context=64, sequences=2, step_tokens=64, page_size=2, pages=40)
    model = Model(limits)
    engine = Engine(limits, model.run)
    for request in make_request(0, [1, 2, b"aaaa", 3, 4, 5], 1), make_request(1, second, 1, salt):
        engine.scheduler.add(request)
        (progress,) = engine.step()
    assert progress.cached_tokens == cached
    assert [span.digest for span in model.plans[-1].encode] == encoded


def test_an_answer_keeps_flowing_beside_a_long_prompt():
    limits = Limits(context=64, sequences=2, step_tokens=4, page_size=2, pages=80)
    engine = Engine(limits, lambda plan: [[Sampled(1)] * len(chunk.draws) for chunk in plan.chunks])
    engine.scheduler.add(make_request(0, [1], max_tokens=30))
    engine.scheduler.add(make_request(1, [1] * 50))
    assert all([progress.request_id for progress in engine.step()] == [0] for _ in range(16))


def test_spare_encoders_work_on_the_images_that_come_next():
    limits = Limits(
        context=64, sequences=4, step_tokens=2, page_size=2, pages=80, encoders=3, step_patches=8
    )
    model = Model(limits)
    engine = model.engine()
    for number, pieces in enumerate([[b"aaaa", b"bbbb", 1], [b"cccc", 1], [b"dddd", 1]]):
        engine.scheduler.add(make_request(number, pieces, max_tokens=1))
    engine.step()
    assert {view.digest for view in model.plans[0].encode} == {b"aaaa", b"bbbb", b"cccc"}


def test_requests_that_come_together_share_their_opening():
    model = Model(Limits(context=64, sequences=4, step_tokens=4, page_size=2, pages=200))
    engine = model.engine()
    for number in range(4):
        engine.scheduler.add(make_request(number, [1] * 40 + [number + 2] * 4, max_tokens=1))
    while engine.scheduler.has_work:
        engine.step()
    assert sum(plan.tokens for plan in model.plans) == 40 + 4 * 4


class Stream:
    """An engine that has been writing an endless answer for a while, and met a photo before."""

    PHOTO_WORK = 20 * (40 * 4 + 40)

    def __init__(self):
        costs = Costs(token=1, patch=1)
        limits = Limits(2000, sequences=8, step_tokens=100, page_size=8, pages=999, costs=costs)
        self.model = Model(limits)
        self.engine = self.model.engine(paced=True)
        self.engine.scheduler.add(replace(make_request(0, [1], 1900), stop_token_ids=frozenset()))
        self.wait_for(1, self.photo(100))

    def photo(self, first):
        return [bytes([n]) * 40 for n in range(first, first + 20)]

    def wait_for(self, request_id, pieces):
        """The time to its first token, and the longest step meanwhile."""
        self.engine.scheduler.add(make_request(request_id, pieces, max_tokens=1))
        times = [self.model.now]
        while True:
            ids = [progress.request_id for progress in self.engine.step()]
            times.append(self.model.now)
            assert 0 in ids
            if request_id in ids:
                return times[-1] - times[0], max(np.diff(times))


def test_an_answer_pauses_only_briefly_for_a_photo_which_is_not_starved():
    stream = Stream()
    stream.engine.step()
    wait, pause = stream.wait_for(2, stream.photo(0))
    assert pause < 15
    assert wait < 1.15 * Stream.PHOTO_WORK


def test_short_requests_overtake_a_photo_but_cannot_hold_it_up_for_ever():
    stream = Stream()
    stream.engine.step()
    stream.engine.scheduler.add(make_request(2, stream.photo(0), max_tokens=1))
    began, number = stream.model.now, 2
    while number == 2 or 2 in stream.engine.scheduler.running:
        number += 1
        wait, _ = stream.wait_for(number, [number + 100] * 30)
        assert wait < 100
    assert stream.model.now - began < 3 * Stream.PHOTO_WORK
