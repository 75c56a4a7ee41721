"""Admission, growth, prefix hits and preemption with several cache groups."""

import pytest

from toy_model import ToyModel, expected_answer, make_request, toy_limits
from vlm_server.engine.cache_kinds import FullAttentionManager

# One pool is small, and may come first or last.
either_order = pytest.mark.parametrize("num_pages", [[9, 99], [99, 9]])


def engine_with(num_pages):
    return ToyModel(toy_limits(16, 4, 64, page_size=2, num_pages=num_pages)).engine()


def held_pages(engine):
    return [len(group.pool.ref_counts) for group in engine.scheduler.kv_cache.groups]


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


@either_order
def test_a_request_that_one_group_cannot_hold_takes_no_pages_of_another(num_pages):
    engine = engine_with(num_pages)
    engine.scheduler.add(make_request(0, [1] * 10))
    engine.scheduler.add(make_request(1, [2] * 10))
    engine.step()
    assert list(engine.scheduler.waiting) == [1]
    assert held_pages(engine) == [5, 5]


@either_order
def test_the_smallest_pool_causes_a_preemption_in_all_groups(num_pages):
    engine = engine_with(num_pages)
    engine.scheduler.add(make_request(0, [1] * 8))
    engine.scheduler.add(make_request(1, [2] * 8))
    engine.step()
    assert held_pages(engine) == [8, 8]
    engine.step()
    assert engine.scheduler.totals["preemptions"] == 1
    assert held_pages(engine) == [5, 5]


@either_order
def test_a_prefix_hit_ends_where_one_group_has_evicted_its_pages(num_pages):
    engine, prompt = engine_with(num_pages), [*range(1, 14)]
    assert run(engine, make_request(0, prompt, 1)) == [0]
    assert run(engine, make_request(1, prompt, 1)) == [12]
    run(engine, make_request(2, [20] * 10, 1))  # leaves 3 of the small pool's 8 pages
    assert run(engine, make_request(3, prompt)) == [6]


def test_a_prefix_hit_ends_where_every_kind_of_cache_can_resume():
    class Checkpointed(FullAttentionManager):
        """Resumes only after every second page, like a recurrent state that is saved there."""

        def find_hits(self, page_key, start, end):
            hits = super().find_hits(page_key, start, end)
            return hits[: len(hits) - (start + len(hits)) % 2]

    engine, prompt = engine_with([99, 9]), [*range(1, 14)]
    engine.scheduler.kv_cache.groups[0] = Checkpointed(engine.scheduler.limits.cache_groups[0])
    run(engine, make_request(0, prompt, 1))
    run(engine, make_request(1, [20] * 10, 1))  # leaves 3 of the small pool's 8 pages
    assert run(engine, make_request(2, prompt)) == [4]
