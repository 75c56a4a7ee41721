"""The scheduler's property test: random limits, cache kinds and requests, on the toy model."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from toy_model import (
    STOP,
    ToyModel,
    expected_answer,
    make_request,
    toy_limits,
    with_states,
    with_window,
)
from vlm_server.settings.limits import ComputeCosts
from vlm_server.types.request import DraftText, ImagePatches
from vlm_server.types.step import EMPTY_SLOT, PADDING_PAGE

CONTEXT = 64
PIECES = [1, 1, 1, 2, STOP, b"aaa", b"bbb", LARGEST_IMAGE := b"ccccccc"]


def random_limits(rng, kinds):
    page_size, chunked = rng.choice([1, 2, 4, 8]), rng.random() < 0.8
    two_way = "window" in kinds and rng.random() < 0.6
    least_tokens, least_pages = len(LARGEST_IMAGE) if two_way else 1, 1 + CONTEXT // page_size
    step_tokens = least_tokens + rng.randint(0, rng.choice([2, 29]))
    limits = toy_limits(
        max_model_len=CONTEXT,
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=step_tokens if chunked else CONTEXT,
        page_size=page_size,
        num_pages=[least_pages + rng.choice([0, 3, 40]) for _ in range(rng.randint(1, 2))],
        prefix_caching=rng.random() < 0.8,
        initial_retention=rng.choice([1, 1, 0, 0.2]),
        chunked_prefill=chunked,
        num_encoders=rng.choice([1, 1, 3]),
        encoder_batch_patches=rng.choice([8, 40]),
        encoder_cache_tokens=rng.choice([0, 10, 100]),
        num_speculative_tokens=(num_drafts := rng.choice([0, 0, 1, 4])),
        num_lookup_tokens=5,
        has_draft_head=(has_head := bool(num_drafts) and rng.random() < 0.5),
        min_decode_rows=has_head * rng.choice([0, 20]),
        ngram_range=(1, 3),
        async_scheduling=not num_drafts and rng.random() < 0.5,
        costs=ComputeCosts(token=rng.choice([1, 5]), patch=rng.choice([1, 3])),
    )
    if "window" in kinds:
        limits = with_window(limits, rng.choice([1, 2, 5, 9, 16]), rng.choice([0, 3, 40]), two_way)
    return with_states(limits, rng.choice([0, 1, 3, 9, 40])) if "state" in kinds else limits


def random_requests(rng):
    """Returns requests with common openings. Some are an earlier one's repeat, or its next turn."""
    opening, requests, pieces = rng.choices(PIECES, k=3), [], []
    for number in rng.sample(range(28), 14):
        if not requests or rng.random() < 0.6:
            pieces = opening[: rng.randint(1, 3)] + rng.choices(PIECES, k=2)
        elif rng.random() < 0.7:
            turn = [*pieces, *expected_answer(requests[-1]), rng.choice(PIECES)]
            pieces = turn if len(make_request(0, turn).prompt.token_ids) < CONTEXT - 4 else pieces
        room = CONTEXT - len(make_request(0, pieces).prompt.token_ids)
        requests.append(make_request(number, pieces, min(number + 1, room), later_turns=number % 3))
    return [with_draft_text(rng, each) if rng.random() < 0.3 else each for each in requests]


def with_draft_text(rng, request):
    """Gives a request its own answer to draft from, with some wrong tokens."""
    text = np.array([n + (rng.random() < 0.15) for n in expected_answer(request)], np.int32)
    return replace(request, prompt=replace(request.prompt, draft_text=DraftText(text, len(text))))


def check_pools(scheduler):
    """Checks that each page and slot is counted once, and that only read-only ones are shared."""
    limits, running, cache = scheduler.limits, scheduler.running.values(), scheduler.kv_cache
    for index, group in enumerate(limits.paged_groups):
        pool, most = cache.pools[index], limits.pages_per_sequence(group.spec)
        tables = [sequence.page_tables[index] for sequence in running]
        check_pool(pool, group, [page for table in tables for page in table if page])
        for sequence, table in zip(running, tables, strict=True):
            assert len(table) - table.count(PADDING_PAGE) <= most
            unfilled = table[sequence.num_computed_tokens // limits.page_size :]
            assert all(pool.ref_counts[n] == 1 and n not in pool.prefix_cache for n in unfilled)
    if cache.states:
        pool, held = cache.states.pool, cache.states.held.values()
        assert cache.states.held.keys() == set(running)
        check_pool(pool, limits.cache_groups[-1], [n for h in held for n in (h.own, *h.others)])
        for each in held:
            assert pool.ref_counts[each.own] == 1
            assert each.own not in pool.prefix_cache
            assert each.current in (EMPTY_SLOT, each.own, *each.others)
            assert len(each.others) <= 1 + limits.async_scheduling
    stopped = (*scheduler.waiting.values(), *scheduler.paused.values())
    assert not any(sequence.page_tables for sequence in stopped)


def check_pool(pool, group, references):
    assert Counter(references) == pool.ref_counts
    pages = PADDING_PAGE, *pool.ref_counts, *pool.prefix_cache.evictable, *pool.free
    assert sorted(pages) == [*range(group.num_pages)]
    assert sum(pool.stats()) == group.num_pages - 1


def play(seed, kinds):
    """Runs one seed's traffic, checks it, and counts what happened in it."""
    rng, happened = random.Random(seed), Counter()
    model = ToyModel(random_limits(rng, kinds))
    engine = model.engine(with_clock=rng.random() < 0.7)
    scheduler, requests, arrival_rate = (
        engine.scheduler,
        random_requests(rng),
        rng.uniform(0.1, 0.7),
    )
    answers, ended, cancelled, arriving = {}, set(), set(), requests[::-1]
    while arriving or scheduler.has_work or scheduler.awaiting_patches or scheduler.paused:
        while arriving and rng.random() < arrival_rate:
            request = arriving.pop()
            bare = replace(request, prompt=replace(request.prompt, patches={}))
            scheduler.add(bare if rng.random() < 0.3 else request)
            answers[request.id] = []
        for request in requests:
            if request.id in scheduler.awaiting_patches and rng.random() < 0.5:
                scheduler.add_patches(ImagePatches(request.id, request.prompt.patches))
                happened["pixels sent late"] += 1
            if request.id in scheduler.paused and rng.random() < 0.3:
                scheduler.resume(request.id)
        if scheduler.running and rng.random() < 0.03:
            scheduler.pause(rng.choice(list(scheduler.running)))
            happened["pauses"] += 1
        if answers and rng.random() < 0.03:
            cancelled.add(victim := rng.choice(list(answers)))
            scheduler.remove(victim)
        for output in engine.step() if scheduler.has_work else ():
            assert output.request_id not in ended | cancelled
            answers[output.request_id].append(output.sampled.token_id)
            ended |= {output.request_id} if output.finish_reason else set()
            happened["cache hits"] += bool(output.cached_tokens)
        check_pools(scheduler)
        assert len(model.plans) < 5000, "it does not end"

    assert ended | cancelled == answers.keys()
    for request in requests:
        ours, right = answers[request.id], expected_answer(request)
        assert ours == (right if request.id in ended else right[: len(ours)])
    totals, chunks = scheduler.totals, [chunk for plan in model.plans for chunk in plan.chunks]
    return happened + Counter(
        {
            "preemptions": totals["preemptions"],
            "accepted drafts": totals["accepted_tokens"],
            "rejected drafts": totals["draft_tokens"] - totals["accepted_tokens"],
            "split encoder batches": sum(0 < plan.encode_until < 1 for plan in model.plans),
            "async steps": sum(chunk.source_chunk == 0 for chunk in chunks),
            "evictions": sum(len(plan.evict) for plan in model.plans),
            "cancellations": len(cancelled - ended),
        }
    )


@pytest.mark.parametrize(
    "seeds",
    [range(40), pytest.param(range(40, 240), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
@pytest.mark.parametrize("kinds", ["full", "window", "state", "window and state"])
def test_random_traffic_leaks_nothing_mixes_nothing_and_ends(kinds, seeds):
    happened = Counter()
    for seed in seeds:
        try:
            happened += play(seed, kinds)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert len(happened) == 10, happened
    assert min(happened.values()) > len(seeds) // 4, happened
