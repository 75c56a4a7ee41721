"""The prefix cache takes more of its pools only when that would have saved work."""

from dataclasses import replace

import pytest

from rig import deploy
from toy_model import STOP, ToyModel, make_request, run, toy_limits, with_states, with_window

KINDS = {
    "full": lambda limits: limits,
    "window": lambda limits: with_window(limits, 4, 400),
    "state": lambda limits: with_states(limits, 100),
}


@pytest.fixture(params=KINDS)
def engine(request):
    limits = KINDS[request.param](toy_limits(32, 4, 64, page_size=2, num_pages=401))
    return ToyModel(replace(limits, initial_retention=0.05)).engine()


def hits_of(engine, chats):
    return [run(engine, make_request(0, [1] * 11, salt=bytes([chat])))[0] for chat in chats]


def test_requests_that_never_come_back_reuse_the_same_pages(engine):
    hits_of(engine, range(40))
    for pool in engine.scheduler.kv_cache.pools:
        _, free, cached = pool.stats()
        assert 0 < cached < 0.1 * (free + cached)
    assert hits_of(engine, [39]) == [10]


def test_the_cache_grows_to_hold_the_requests_that_come_back(engine):
    assert not any(hits_of(engine, range(20)))
    assert not all(hits_of(engine, range(20)))
    hits_of(engine, range(20))
    assert hits_of(engine, range(20)) == [10] * 20


def test_the_cache_catches_up_with_chats_that_grow(engine):
    """As in Qwen's templates, a turn's generation prompt and answer are rewritten in the next."""
    history = []
    for _ in range(4):
        shared, history = len(history), [*history, 4, 4, 2, 2, 2, STOP]
        requests = (make_request(0, [*history, 3, 3, 3], salt=bytes([n])) for n in range(12))
        hits = [run(engine, request)[0] for request in requests]
    assert hits == [shared] * 12


def test_only_a_default_sized_cache_starts_small(qwen):
    deployment = deploy(qwen, max_num_seqs=1 << 14)
    size = deployment.pools.total_bytes(deployment.limits.cache_groups)
    assert size * deployment.limits.initial_retention == pytest.approx(512 << 20)
    assert deploy(qwen, kv_cache_memory_bytes=4 << 30).limits.initial_retention == 1
