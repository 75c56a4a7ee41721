"""The scheduler under memory pressure, with paused requests, and with failed sampling."""

import random
from dataclasses import replace

import pytest

from toy_model import ToyModel, endless, expected_answer, make_request, toy_limits
from vlm_server.engine.core import Engine
from vlm_server.types.request import SampledToken

ONE_CONTEXT = toy_limits(
    max_model_len=64, max_num_seqs=8, max_num_batched_tokens=8, page_size=4, num_pages=17
)


@pytest.mark.parametrize("with_clock", [False, True])
@pytest.mark.parametrize("caching", [False, True])
def test_a_request_that_needs_the_whole_pool_gets_through_an_endless_crowd(with_clock, caching):
    rng = random.Random(0)
    engine = ToyModel(replace(ONE_CONTEXT, prefix_caching=caching)).engine(with_clock)
    added_at, ages, whole_pools = {}, [], 0
    for step in range(3000):
        while len(added_at) < 12:
            is_large = rng.random() < 0.2
            pieces = rng.choices([1, 2, 3, b"aaa"], k=12 if is_large else 2)
            request = make_request(number := len(added_at) + len(ages), pieces, 12)
            max_output = 64 - len(request.prompt.token_ids)
            engine.scheduler.add(
                endless(replace(request, max_tokens=max_output if is_large else 12))
            )
            added_at[number], whole_pools = step, whole_pools + is_large
        ages += [
            step - added_at.pop(output.request_id)
            for output in engine.step()
            if output.finish_reason
        ]
    # At worst it waits for the eleven before it, each alone and with a step for every token.
    assert max(*ages, *(3000 - step for step in added_at.values())) < 12 * 64
    assert min(whole_pools, engine.scheduler.totals["preemptions"]) > 20


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_pauses_at_any_moment_change_no_answer(async_scheduling):
    for seed in range(30):
        rng = random.Random(seed)
        engine = ToyModel(replace(ONE_CONTEXT, async_scheduling=async_scheduling)).engine()
        scheduler = engine.scheduler
        requests = [make_request(n, rng.choices([1, 2, b"aa"], k=5), 20) for n in range(4)]
        answers = [[] for _ in requests]
        for request in requests:
            scheduler.add(request)
        while scheduler.has_work or scheduler.paused:
            rng.choice([scheduler.pause, scheduler.resume])(rng.randrange(8))
            assert not any(sequence.page_tables for sequence in scheduler.paused.values())
            for output in engine.step() if scheduler.has_work else ():
                answers[output.request_id].append(output.sampled.token_id)
        assert answers == list(map(expected_answer, requests))
        assert not scheduler.kv_cache.groups[0].pool.ref_counts


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize("leaves_first", [False, True])
def test_pages_that_another_requests_nan_has_leaked_into_fail_nobody(leaves_first, group):
    """Here token 7 spoils every page that is written along with it."""
    spoiled = set()

    def launch(plan):
        for chunk in plan.chunks:
            written = {
                chunk.page_tables[group][index // 4] for index in range(chunk.start, chunk.end)
            }
            is_bad = 7 in chunk.token_ids or not spoiled.isdisjoint(
                chunk.page_tables[group][: chunk.start // 4]
            )
            (spoiled.update if is_bad else spoiled.difference_update)(written)
        tokens = [
            1 if spoiled.isdisjoint(c.page_tables[group][: -(-c.end // 4)]) else -1
            for c in plan.chunks
        ]
        return lambda: [
            [SampledToken(t)] * len(c.sampling_rows)
            for t, c in zip(tokens, plan.chunks, strict=True)
        ]

    engine = Engine(toy_limits(64, 8, 8, page_size=4, num_pages=[17, 17]), launch)
    engine.scheduler.add(make_request(0, [1, 2, 3, 4, 7, *[5] * 9]))
    engine.step()
    if leaves_first:
        engine.scheduler.remove(0)
    engine.scheduler.add(make_request(1, [1, 2, 3, 4, 5]))
    endings = {}
    while engine.scheduler.has_work:
        endings |= {output.request_id: output.finish_reason for output in engine.step()}
    assert endings == ({1: "length"} if leaves_first else {0: "no_token", 1: "length"})
    prefix_cache = engine.scheduler.kv_cache.groups[group].pool.prefix_cache
    assert leaves_first or spoiled.isdisjoint(prefix_cache.evictable)
