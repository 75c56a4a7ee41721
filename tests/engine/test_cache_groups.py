"""Admission, growth, prefix hits and preemption with several cache groups."""

import pytest

from toy_model import STOP, ToyModel, make_request, run, toy_limits, with_states

# One pool is small, and may come first or last.
either_order = pytest.mark.parametrize("num_pages", [[9, 99], [99, 9]])


def engine_with(num_pages):
    return ToyModel(toy_limits(16, 4, 64, page_size=2, num_pages=num_pages)).engine()


def held_pages(engine):
    return [len(group.pool.ref_counts) for group in engine.scheduler.kv_cache.groups]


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
    limits = with_states(toy_limits(16, 4, 64, page_size=2, num_pages=9), spare_slots=9)
    engine, prompt = ToyModel(limits).engine(), [1, 2, 3, STOP, *range(5, 14)]
    run(engine, make_request(0, prompt, 1))  # leaves snapshots after 4 and 12 tokens
    run(engine, make_request(1, [20] * 10, 1))  # leaves 3 of the 8 pages
    assert run(engine, make_request(2, prompt)) == [4]
