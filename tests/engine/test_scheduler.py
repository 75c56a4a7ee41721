"""What the scheduler computes and reuses."""

import pytest

from toy_model import ToyModel, make_request, toy_limits
from vlm_server.engine.core import Engine
from vlm_server.types.request import SampledToken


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
