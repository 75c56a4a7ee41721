"""What the scheduler computes, reuses and gives back."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from toy_model import ToyModel, expected_answer, make_request, toy_limits
from vlm_server.engine.core import Engine
from vlm_server.settings.limits import ComputeCosts
from vlm_server.types.request import ImagePatches, SampledToken
from vlm_server.types.step import PADDING_PAGE


def random_limits(rng):
    page_size, chunked = rng.choice([1, 2, 4, 8]), rng.random() < 0.8
    return toy_limits(
        max_model_len=64,
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.randint(1, 30) if chunked else 64,
        page_size=page_size,
        num_pages=[1 + 64 // page_size + rng.choice([0, 3, 40]) for _ in range(rng.randint(1, 3))],
        prefix_caching=rng.random() < 0.8,
        chunked_prefill=chunked,
        num_encoders=rng.choice([1, 1, 3]),
        encoder_batch_patches=rng.choice([8, 40]),
        encoder_cache_tokens=rng.choice([0, 10, 100]),
        num_speculative_tokens=(num_drafts := rng.choice([0, 0, 1, 4])),
        ngram_range=(1, 3),
        async_scheduling=not num_drafts and rng.random() < 0.5,
        costs=ComputeCosts(token=rng.choice([1, 5]), patch=rng.choice([1, 3])),
    )


def check_pages(scheduler):
    limits, running = scheduler.limits, scheduler.running.values()
    for index, group in enumerate(scheduler.kv_cache.groups):
        pool, tables = group.pool, [sequence.page_tables[index] for sequence in running]
        held = Counter(page for table in tables for page in table)
        assert held == pool.ref_counts
        pages = PADDING_PAGE, *held, *pool.prefix_cache.evictable, *pool.free
        assert sorted(pages) == [*range(limits.cache_groups[index].num_pages)]
        for sequence, table in zip(running, tables, strict=True):
            assert len(table) * limits.page_size == sequence.num_slots
            unfilled = table[sequence.num_computed_tokens // limits.page_size :]
            assert all(held[page] == 1 for page in unfilled)
    assert sum(scheduler.kv_cache.page_counts()) == limits.usable_pages
    assert not any(sequence.page_tables for sequence in scheduler.waiting.values())


def test_random_traffic_leaks_nothing_mixes_nothing_and_ends():
    happened = Counter({"pixels sent late": 0})
    for seed in range(300):
        rng = random.Random(seed)
        limits = random_limits(rng)
        model = ToyModel(limits)
        engine = model.engine(paced=rng.random() < 0.7)
        pieces = [1, 1, 1, 2, b"aaa", b"bbb", b"ccccccc"]
        opening = rng.choices(pieces, k=3)
        requests = [
            make_request(n, opening[: rng.randint(1, 3)] + rng.choices(pieces, k=2), n + 1)
            for n in rng.sample(range(28), 14)
        ]
        answers, ended, cancelled, arriving = {}, set(), set(), list(requests)
        while arriving or engine.scheduler.has_work or engine.scheduler.awaiting_patches:
            while arriving and rng.random() < 0.5:
                request = arriving.pop()
                bare = replace(request, prompt=replace(request.prompt, patches={}))
                engine.scheduler.add(bare if rng.random() < 0.3 else request)
                answers[request.id] = []
            for request in requests:
                if request.id in engine.scheduler.awaiting_patches and rng.random() < 0.5:
                    engine.scheduler.add_patches(ImagePatches(request.id, request.prompt.patches))
                    happened["pixels sent late"] += 1
            if answers and rng.random() < 0.03:
                cancelled.add(victim := rng.choice(list(answers)))
                engine.scheduler.remove(victim)
            for output in engine.step() if engine.scheduler.has_work else ():
                assert output.request_id not in ended | cancelled
                answers[output.request_id].append(output.sampled.token_id)
                ended |= {output.request_id} if output.finish_reason else set()
                happened["cache hits"] += bool(output.cached_tokens)
            check_pages(engine.scheduler)
            assert len(model.plans) < 5000, f"seed {seed} does not end"

        assert ended | cancelled == answers.keys()
        for request in requests:
            ours, right = answers[request.id], expected_answer(request)
            assert ours == (right if request.id in ended else right[: len(ours)]), f"seed {seed}"
        happened["preemptions"] += engine.scheduler.totals["preemptions"]
        happened["accepted drafts"] += (right := engine.scheduler.totals["accepted_tokens"])
        happened["rejected drafts"] += engine.scheduler.totals["draft_tokens"] - right
        happened["split encoder batches"] += sum(0 < plan.encode_until < 1 for plan in model.plans)
        happened["async steps"] += sum(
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
    limits = toy_limits(
        max_model_len=64, max_num_seqs=2, max_num_batched_tokens=64, page_size=2, num_pages=40
    )
    model = ToyModel(limits)
    engine = model.engine()
    for request in make_request(0, [1, 2, b"aaaa", 3, 4, 5], 1), make_request(1, second, 1, salt):
        engine.scheduler.add(request)
        (output,) = engine.step()
    assert output.cached_tokens == cached
    assert [span.digest for span in model.plans[-1].encode] == encoded


def test_an_answer_keeps_flowing_beside_a_long_prompt():
    limits = toy_limits(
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
    assert all([output.request_id for output in engine.step()] == [0] for _ in range(16))


def test_spare_encoders_work_on_the_images_that_come_next():
    limits = toy_limits(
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
        toy_limits(
            max_model_len=64, max_num_seqs=4, max_num_batched_tokens=4, page_size=2, num_pages=200
        )
    )
    engine = model.engine()
    for number in range(4):
        engine.scheduler.add(make_request(number, [1] * 40 + [number + 2] * 4, max_tokens=1))
    while engine.scheduler.has_work:
        engine.step()
    assert sum(plan.tokens for plan in model.plans) == 40 + 4 * 4
