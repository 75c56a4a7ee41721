"""What later requests reuse when layers have recurrent states or sliding windows."""

from dataclasses import replace
from itertools import count

import pytest

from toy_model import (
    STOP,
    ToyModel,
    endless,
    expected_answer,
    make_request,
    run,
    toy_limits,
    with_states,
    with_window,
)
from vlm_server.engine.core import Engine
from vlm_server.types.request import SampledToken

PAGE = 4
LIMITS = toy_limits(400, 4, 16, page_size=PAGE, num_pages=999)
STATES, WINDOW = with_states(LIMITS, spare_slots=15), with_window(LIMITS, 8, spare_pages=20)
HEADER, THINK = [30], [31] * 6  # a generation prompt, of which the history keeps only the header
PICTURE = b"p" * 21
either_kind = pytest.mark.parametrize("limits", [STATES, WINDOW], ids=["states", "window"])


class Chats:
    def __init__(self, limits):
        self.model, self.ids = ToyModel(limits), count()
        self.engine = self.model.engine()

    def request(self, pieces, max_tokens=1, **options):
        return endless(make_request(next(self.ids), pieces, max_tokens, **options))

    def hit(self, pieces, max_tokens=1):
        return run(self.engine, self.request(pieces, max_tokens))[0]


def whole_pages(tokens):
    return tokens // PAGE * PAGE


@either_kind
def test_a_second_question_reuses_the_picture_after_a_long_answer(limits):
    chats = Chats(limits)
    chats.hit([1, 2, PICTURE, *[3] * 20, STOP, *HEADER], max_tokens=150)
    assert chats.hit([1, 2, PICTURE, *[4] * 20, STOP, *HEADER]) == whole_pages(2 + len(PICTURE))


def test_a_picture_of_many_tiles_gets_one_snapshot():
    chats = Chats(STATES)
    request = chats.request([*(bytes([n]) * 9 for n in range(6)), *[3] * 20])
    run(chats.engine, replace(request, prompt=replace(request.prompt, media_ends=(54,))))
    assert chats.engine.scheduler.kv_cache.pool_stats()[-1].cached == 2  # and the last page's


@either_kind
@pytest.mark.parametrize("length", range(20, 20 + PAGE))
def test_a_second_turn_resumes_where_the_template_dropped_the_reasoning(limits, length):
    chats, history = Chats(limits), [*[1] * length, STOP, *HEADER]
    chats.hit([*history, *THINK], max_tokens=120)
    assert chats.hit([*history, 5, STOP, 6, STOP, *HEADER, *THINK]) >= whole_pages(length + 1)


@either_kind
@pytest.mark.parametrize(
    "mode", [{}, {"async_scheduling": True}, {"num_speculative_tokens": 3}], ids=str
)
@pytest.mark.parametrize("length", range(30, 30 + PAGE))
def test_a_second_turn_resumes_after_an_answer_that_the_template_keeps(limits, mode, length):
    chats, prompt = Chats(replace(limits, **mode)), [*[1] * 9, STOP, *HEADER]
    run(chats.engine, first := chats.request(prompt, length))
    history = [*prompt, *expected_answer(first)]
    assert chats.hit([*history, 6, STOP, *HEADER]) == whole_pages(len(history) - 1)


@either_kind
def test_a_second_turn_resumes_in_an_answer_that_a_stop_string_cut_short(limits):
    chats, prompt = Chats(limits), [*[1] * 9, STOP, *HEADER]
    run(chats.engine, first := chats.request(prompt, 30))
    history = [*prompt, *expected_answer(first)][:39]
    assert chats.hit([*history, 40, STOP, *HEADER]) == 36


@either_kind
def test_a_shared_system_prompt_hits_from_its_third_use_on(limits):
    chats, system = Chats(limits), [1] * 30
    chats.hit([*system, *[2] * 20, STOP], max_tokens=150)
    chats.hit([*system, *[3] * 20, STOP], max_tokens=150)
    assert chats.hit([*system, *[4] * 20, STOP]) == whole_pages(len(system))


@pytest.mark.parametrize("step_tokens", [16, 400])
def test_requests_that_come_together_compute_their_prompt_once(step_tokens):
    chats = Chats(replace(STATES, max_num_batched_tokens=step_tokens))
    requests = [chats.request([1, PICTURE, *[2] * 20, STOP]) for _ in range(4)]
    assert run(chats.engine, *requests) == [0, 40, 40, 40]


def test_one_long_chat_does_not_flush_the_snapshots_of_others():
    chats = Chats(STATES)
    others = [[*[number] * 12, STOP, *HEADER] for number in (2, 3)]
    for history in others:
        chats.hit([*history, *THINK], max_tokens=9)
    history = []
    for _ in range(20):
        earlier = len(history) - 5
        history += [*[1] * 9, STOP, *HEADER]
        assert chats.hit([*history, *THINK], max_tokens=9) >= whole_pages(earlier)
        history += [5, 5, 5, STOP]
    for history in others:
        assert chats.hit([*history, 5, STOP, 6, STOP]) == 12


@either_kind
def test_a_paused_request_resumes_from_its_last_page(limits):
    chats = Chats(limits)
    scheduler = chats.engine.scheduler
    scheduler.add(chats.request([1] * 10, 60))
    for _ in range(41):
        chats.engine.step()
    scheduler.pause(0)
    scheduler.resume(0)
    chats.engine.step()
    assert [(chunk.start, chunk.end) for chunk in chats.model.plans[-1].chunks] == [(48, 51)]


def test_a_pool_without_room_for_snapshots_delays_nobody():
    chats = Chats(with_states(LIMITS, spare_slots=3))
    chats.hit(prompt := [1] * 9)
    run(chats.engine, *(chats.request(pieces, 20) for pieces in ([2], [3], [4], prompt)))
    assert [len(plan.chunks) for plan in chats.model.plans[1:]] == [4] * 20


@either_kind
def test_a_nan_takes_all_that_its_request_cached_out_of_the_prefix_cache(limits):
    def launch(plan):
        return lambda: [[SampledToken(-1)] * len(chunk.sampling_rows) for chunk in plan.chunks]

    engine = Engine(limits, launch)
    engine.scheduler.add(make_request(0, [1, PICTURE, STOP, *[2] * 40]))
    while not (outputs := engine.step()):
        was_cached = engine.scheduler.kv_cache.pool_stats()
    assert outputs[0].finish_reason == "no_token"
    assert any(pool.cached for pool in was_cached)
    assert all(pool.held == pool.cached == 0 for pool in engine.scheduler.kv_cache.pool_stats())


@either_kind
@pytest.mark.parametrize("sends_reasoning", [True, False])
def test_a_turn_after_tool_calls_resumes_at_the_question_before_them(limits, sends_reasoning):
    chats, question = Chats(limits), [*[1] * 21, STOP]
    for number in range(2, 22):  # a server that has run for a while has no free slots
        chats.hit([number] * 9)
    history = question
    for _ in range(12):
        prompt = [*history, *HEADER, *THINK]
        run(chats.engine, step := chats.request(prompt, 9, later_turns=prompt.count(STOP) - 1))
        call = [*prompt, *expected_answer(step)] if sends_reasoning else [*history, *HEADER, 5]
        history = [*call, STOP, *[6] * 5, STOP]
    assert chats.hit([*question, *HEADER, 5, STOP, 7, STOP]) == whole_pages(len(question))
