"""The pages that sliding-window layers hold, and spans whose tokens attend to one another."""

from dataclasses import replace

import pytest

from toy_model import ToyModel, endless, make_request, run, toy_limits, with_window

WINDOW = 16
LIMITS = toy_limits(400, 8, 8, page_size=4, num_pages=999)


@pytest.mark.parametrize("prompt_length", [1, 12 * WINDOW])
@pytest.mark.parametrize(
    "mode", [{}, {"async_scheduling": True}, {"num_speculative_tokens": 3}], ids=str
)
def test_ten_windows_hold_no_more_pages_than_two(prompt_length, mode):
    engine = ToyModel(with_window(replace(LIMITS, **mode), WINDOW, spare_pages=99)).engine()
    engine.scheduler.add(endless(make_request(0, [1] * prompt_length, 12 * WINDOW)))
    (sequence,) = engine.scheduler.waiting.values()
    most = []
    for windows in 2, 10:
        held = []
        while sequence.num_computed_tokens < windows * WINDOW:
            engine.step()
            held.append(engine.scheduler.kv_cache.pool_stats()[0].held)
        most.append(max(held))
    step_pages = 2 if prompt_length == 1 else 3  # a step's 8 tokens may start mid-page
    assert most[1] <= most[0] <= WINDOW // 4 + step_pages


@pytest.mark.parametrize("step_tokens", [7, 8])
@pytest.mark.parametrize("spare_pages", range(5))
def test_a_long_prompt_waits_for_a_window_and_does_not_keep_restarting(step_tokens, spare_pages):
    limits = replace(LIMITS, max_num_batched_tokens=step_tokens, prefix_caching=False)
    engine = ToyModel(with_window(limits, WINDOW, spare_pages)).engine()
    run(engine, endless(make_request(0, [1], 100)), make_request(1, [2] * 6 * WINDOW))
    assert engine.scheduler.totals["preemptions"] <= 1


@pytest.mark.parametrize("with_clock", [False, True])
def test_a_span_as_large_as_a_step_gets_past_decodes_and_short_prompts(with_clock):
    model = ToyModel(with_window(LIMITS, WINDOW, spare_pages=999, two_way=True))
    engine = model.engine(with_clock)
    for number in range(3):
        engine.scheduler.add(endless(make_request(number, [number + 1], 300)))
    engine.step()
    engine.scheduler.add(make_request(3, [4, b"a" * 8, 4, b"b" * 8, 4], 1))
    for number in range(4, 24):
        engine.scheduler.add(make_request(number, [number], 1))
        ids = {output.request_id for output in engine.step()}
        assert ids >= {0, 1, 2}
        if 3 in ids:
            break
    chunks = [chunk for plan in model.plans for chunk in plan.chunks if chunk.request_id == 3]
    assert [chunk.end for chunk in chunks] == [1, 9, 10, 18, 19]
