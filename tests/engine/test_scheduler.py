"""What the scheduler computes, reuses and gives back."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from toy_model import ToyModel, expected_answer, make_request
from vlm_server.engine.core import Engine
from vlm_server.settings.limits import ComputeCosts, Limits
from vlm_server.types.request import ImagePatches, SampledToken
from vlm_server.types.step import PADDING_PAGE


def random_limits(dice):
    page_size, chunked = dice.choice([1, 2, 4, 8]), dice.random() < 0.8
    return Limits(
        max_model_len=64,
        max_num_seqs=dice.randint(1, 8),
        max_num_batched_tokens=dice.randint(1, 30) if chunked else 64,
        page_size=page_size,
        num_pages=1 + 64 // page_size + dice.choice([0, 3, 40]),
        prefix_caching=dice.random() < 0.8,
        chunked_prefill=chunked,
        num_encoders=dice.choice([1, 1, 3]),
        encoder_batch_patches=dice.choice([8, 40]),
        encoder_cache_tokens=dice.choice([0, 10, 100]),
        num_speculative_tokens=(guesses := dice.choice([0, 0, 1, 4])),
        ngram_range=(1, 3),
        async_scheduling=not guesses and dice.random() < 0.5,
        costs=ComputeCosts(token=dice.choice([1, 5]), patch=dice.choice([1, 3])),
    )


def check_pages(scheduler):
    pool, size, running = scheduler.pool, scheduler.limits.page_size, scheduler.running.values()
    held = Counter(page for sequence in running for page in sequence.pages)
    assert held == pool.holders
    assert sorted([PADDING_PAGE, *held, *pool.idle, *pool.free]) == [
        *range(scheduler.limits.num_pages)
    ]
    for sequence in running:
        assert all(held[page] == 1 for page in sequence.pages[sequence.computed // size :])
    assert not any(sequence.pages for sequence in scheduler.waiting.values())


def test_random_traffic_leaks_nothing_mixes_nothing_and_ends():
    happened = Counter({"pixels sent late": 0})
    for seed in range(300):
        dice = random.Random(seed)
        limits = random_limits(dice)
        model = ToyModel(limits)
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
                    engine.scheduler.supply(ImagePatches(request.id, request.prompt.patches))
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
            ours, right = answers[request.id], expected_answer(request)
            assert ours == (right if request.id in ended else right[: len(ours)]), f"seed {seed}"
        happened["preemptions"] += engine.scheduler.totals["preemptions"]
        happened["right guesses"] += (right := engine.scheduler.totals["accepted_tokens"])
        happened["wrong guesses"] += engine.scheduler.totals["draft_tokens"] - right
        happened["paused rounds"] += sum(0 < plan.encode_until < 1 for plan in model.plans)
        happened["steps ahead"] += sum(
            c.source_chunk == 0 for plan in model.plans for c in plan.chunks
        )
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
    limits = Limits(
        max_model_len=64, max_num_seqs=2, max_num_batched_tokens=64, page_size=2, num_pages=40
    )
    model = ToyModel(limits)
    engine = model.engine()
    for request in make_request(0, [1, 2, b"aaaa", 3, 4, 5], 1), make_request(1, second, 1, salt):
        engine.scheduler.add(request)
        (progress,) = engine.step()
    assert progress.cached_tokens == cached
    assert [span.digest for span in model.plans[-1].encode] == encoded


def test_an_answer_keeps_flowing_beside_a_long_prompt():
    limits = Limits(
        max_model_len=64, max_num_seqs=2, max_num_batched_tokens=4, page_size=2, num_pages=80
    )
    engine = Engine(
        limits,
        lambda plan: (
            lambda: [[SampledToken(1)] * len(chunk.sampling_rows) for chunk in plan.chunks]
        ),
    )
    engine.scheduler.add(make_request(0, [1], max_tokens=30))
    engine.scheduler.add(make_request(1, [1] * 50))
    assert all([progress.request_id for progress in engine.step()] == [0] for _ in range(16))


def test_spare_encoders_work_on_the_images_that_come_next():
    limits = Limits(
        max_model_len=64,
        max_num_seqs=4,
        max_num_batched_tokens=2,
        page_size=2,
        num_pages=80,
        num_encoders=3,
        encoder_batch_patches=8,
    )
    model = ToyModel(limits)
    engine = model.engine()
    for number, pieces in enumerate([[b"aaaa", b"bbbb", 1], [b"cccc", 1], [b"dddd", 1]]):
        engine.scheduler.add(make_request(number, pieces, max_tokens=1))
    engine.step()
    assert {view.digest for view in model.plans[0].encode} == {b"aaaa", b"bbbb", b"cccc"}


def test_requests_that_come_together_share_their_opening():
    model = ToyModel(
        Limits(
            max_model_len=64, max_num_seqs=4, max_num_batched_tokens=4, page_size=2, num_pages=200
        )
    )
    engine = model.engine()
    for number in range(4):
        engine.scheduler.add(make_request(number, [1] * 40 + [number + 2] * 4, max_tokens=1))
    while engine.scheduler.has_work:
        engine.step()
    assert sum(plan.tokens for plan in model.plans) == 40 + 4 * 4
