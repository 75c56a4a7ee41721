"""How long streams pause and prompts wait, measured on the toy model's clock."""

import numpy as np
import pytest

from toy_model import ToyModel, make_request, toy_limits
from vlm_server.settings.limits import ComputeCosts
from vlm_server.types.request import SampledToken


class Parrot(ToyModel):
    def _sample(self, chunk, last):
        return SampledToken(1)


def endless(request_id):
    return make_request(request_id, [request_id + 2], max_tokens=1900)


class Stream:
    """An engine that is decoding an endless request, and has already timed one photo."""

    PHOTO_WORK = 20 * (40 * 4 + 40)

    def __init__(self, row_time=0):
        costs = ComputeCosts(token=1, patch=1)
        limits = toy_limits(
            2000,
            max_num_seqs=33,
            max_num_batched_tokens=100,
            page_size=8,
            num_pages=9999,
            costs=costs,
        )
        self.model = Parrot(limits, row_time)
        self.engine = self.model.engine(with_clock=True)
        self.engine.scheduler.add(endless(0))
        self.wait_for(1, self.photo(100))

    def photo(self, first):
        return [bytes([n]) * 40 for n in range(first, first + 20)]

    def wait_for(self, request_id, pieces):
        """Adds a request, and returns the time to its first token and the longest step."""
        self.engine.scheduler.add(make_request(request_id, pieces, max_tokens=1))
        times = [self.model.now]
        while True:
            ids = [output.request_id for output in self.engine.step()]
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


@pytest.mark.parametrize("row_time", [0.1, 0.3, 1])
def test_a_photo_is_not_charged_with_the_time_of_a_crowds_answers(row_time):
    stream = Stream(row_time)
    for number in range(10, 41):
        stream.engine.scheduler.add(endless(number))
    while not stream.engine.scheduler.is_decode_only:
        stream.engine.step()
    wait, pause = stream.wait_for(2, stream.photo(0))
    assert pause < 15 * (1 + 31 * row_time)
    assert wait < 1.25 * Stream.PHOTO_WORK


@pytest.mark.parametrize("size", [5, 9, 10, 12, 14, 15, 30])
def test_short_requests_overtake_a_photo_but_cannot_hold_it_up_for_ever(size):
    stream = Stream()
    stream.engine.step()
    stream.engine.scheduler.add(make_request(2, stream.photo(0), max_tokens=1))
    began, number = stream.model.now, 2
    while number == 2 or 2 in stream.engine.scheduler.running:
        number += 1
        wait, _ = stream.wait_for(number, [number + 100] * size)
        assert wait < 100
    assert stream.model.now - began < 3 * Stream.PHOTO_WORK


def test_draft_tokens_leave_space_for_a_prompt():
    limits = toy_limits(
        2000,
        max_num_seqs=32,
        max_num_batched_tokens=32,
        page_size=8,
        num_pages=9999,
        num_speculative_tokens=5,
    )
    engine = Parrot(limits).engine()
    for number in range(6):
        engine.scheduler.add(endless(number))
    for _ in range(5):
        engine.step()
    assert len(engine.step()) == 32
    engine.scheduler.add(make_request(9, [7, 8, 9]))
    assert not engine.scheduler.is_decode_only
    assert 9 in [output.request_id for output in engine.step()]


@pytest.mark.parametrize("streams", [0, 1])
def test_short_prompts_that_wait_together_are_prefilled_in_one_step(streams):
    """Here a decode step takes as long as 20 tokens of prefill, as when both read all weights."""
    costs = ComputeCosts(token=0.05)
    model = Parrot(toy_limits(2000, 33, 600, page_size=8, num_pages=9999, costs=costs))
    engine = model.engine(with_clock=True)
    engine.scheduler.add(make_request(0, [2] * 16, max_tokens=1900 if streams else 4))
    for _ in range(4):
        engine.step()
    for number in range(1, 33):
        engine.scheduler.add(make_request(number, [number + 2] * 16))
    assert len(engine.step()) == streams + 32
