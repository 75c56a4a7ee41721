"""Drafts from a prediction or a text layer: what is proposed, and which drafts get rows."""

import random
from dataclasses import replace

import numpy as np
import pytest

from toy_model import ToyModel, endless, expected_answer, make_request, run, toy_limits
from vlm_server.engine.drafter import INITIAL_ROW_COST, RowCost
from vlm_server.engine.text_lookup import MAX_FOLLOWED, TextLookup
from vlm_server.types.request import DraftText, SampledToken

TEXT = random.Random(0).sample(range(100, 9999), 200)
OTHER = random.Random(1).sample(range(10_000, 19_999), 200)


def proposal(output, text=TEXT, prediction_length=0):
    lookup = TextLookup(DraftText(np.array(text, np.int32), prediction_length), 2, 999)
    tokens = np.array([7, 8, *output], np.int32)
    return [lookup.propose(tokens[:end], 5) for end in range(2, len(tokens) + 1)][-1]


@pytest.mark.parametrize(
    ("output", "position"),
    [
        (TEXT[:20], 20),
        ([*TEXT[:20], 1, 2, 3, TEXT[20]], 21),
        ([*TEXT[:20], 1, TEXT[21]], 22),
        ([*TEXT[:20], TEXT[25]], 26),
        ([*TEXT[100:120], *TEXT[40:43]], 43),
    ],
    ids=["in step", "after a tag", "after another spelling", "after a gap", "out of order"],
)
def test_it_finds_its_place_in_the_text(output, position):
    draft = proposal(output)
    assert draft.tokens[:2] == TEXT[position : position + 2]
    assert draft.accept_probs == sorted(draft.accept_probs, reverse=True)


def test_a_repeated_phrase_is_continued_where_the_answer_has_come_to():
    phrase = OTHER[:10]
    text = [*phrase, *TEXT[:30], *phrase, *TEXT[30:60], *phrase, *TEXT[60:]]
    assert proposal([*text[:40], 1, *phrase], text).tokens == TEXT[30:35]


def test_markup_is_drafted_from_the_answer_up_to_where_it_varies():
    lines = [[1, 2, 3, 4, OTHER[n], 5, *TEXT[9 * n : 9 * n + 9]] for n in range(8)]
    draft = proposal([*(token for line in lines for token in line), 1], prediction_length=200)
    assert (draft.tokens[:3], draft.is_prediction) == ([2, 3, 4], False)
    assert draft.accept_probs[2] > 0.5 > sum(draft.accept_probs[3:])


def test_a_draft_ends_with_the_text():
    assert proposal(TEXT[:-2], prediction_length=200)[::2] == (TEXT[-2:], True)
    assert proposal(TEXT).tokens == []


def test_a_long_answer_without_drafts_is_caught_up_with_in_a_few_searches(monkeypatch):
    lookup, searched = TextLookup(DraftText(np.array(TEXT, np.int32)), 0, 9999), []
    search = lookup._search
    monkeypatch.setattr(lookup, "_search", lambda token: (searched.append(token), search(token)))
    output = [*OTHER, *range(20_000, 25_000), *TEXT[50:100]]
    assert lookup.propose(np.array(output, np.int32), 5).tokens == TEXT[100:105]
    assert len(searched) <= MAX_FOLLOWED
    assert lookup.propose(np.array(output + OTHER[:9], np.int32), 2).tokens == OTHER[9:11]


class Reader(ToyModel):
    """Answers a prompt of two tokens with TEXT."""

    def _sample(self, chunk, last):
        return SampledToken(TEXT[last - 1])


def reading(texts, row_time=0, **limits):
    """Runs a request for each draft text, and returns the model and the scheduler's counters."""
    sizes = {"max_num_seqs": 16, "num_lookup_tokens": 7} | limits
    limits = toy_limits(256, max_num_batched_tokens=64, page_size=4, num_pages=999, **sizes)
    engine, answers = (model := Reader(limits, row_time)).engine(with_clock=True), {}
    for number, text in enumerate(texts):
        request = make_request(number, [1, 2], len(TEXT))
        given = text and DraftText(np.array(text, np.int32))
        engine.scheduler.add(replace(request, prompt=replace(request.prompt, draft_text=given)))
    while engine.scheduler.has_work:
        for output in engine.step():
            answers.setdefault(output.request_id, []).append(output.sampled.token_id)
    assert list(answers.values()) == [TEXT] * len(texts)
    return model, engine.scheduler.totals


def test_a_right_text_saves_steps_and_a_wrong_one_costs_next_to_nothing():
    assert len(reading([TEXT])[0].plans) < 35
    assert reading([OTHER])[1]["draft_tokens"] == 0
    assert reading([TEXT[::-1]])[1]["draft_tokens"] < 10


def test_drafts_take_only_free_rows_and_the_likeliest_come_first():
    assert not reading([TEXT] * 3, max_num_seqs=3)[1]["draft_tokens"]
    model, _ = reading([TEXT[::-1], TEXT], max_num_seqs=6)
    assert [chunk.num_draft_tokens for chunk in model.plans[20].chunks] == [0, 4]


def test_drafts_are_shorter_where_rows_cost_more():
    text = [0 if n % 7 == 6 else token for n, token in enumerate(TEXT)]
    cheap, costly = (reading([text], row_time)[1]["draft_tokens"] for row_time in (0.01, 0.6))
    assert costly < 0.9 * cheap


@pytest.mark.parametrize("cost", [0.05, 0.3])
def test_the_cost_of_a_row_is_measured_despite_slow_steps(cost):
    meter, rng = RowCost(), random.Random(0)
    assert meter.value == INITIAL_ROW_COST
    for step in range(100):
        rows = rng.randint(2, 12)
        meter.record(2, rows, 0.01 * (1 + cost * (rows - 1)) * (1 if step % 9 else 5))
    assert meter.value == pytest.approx(cost)


def test_async_scheduling_pauses_only_while_drafts_pay():
    model, totals = reading([TEXT[80:140]], async_scheduling=True)
    chunks = [chunk for plan in model.plans for chunk in plan.chunks]
    assert totals["accepted_tokens"] > 40
    assert all(c.source_chunk == 0 for c in chunks if 8 < c.start < 80 or c.start > 150)


def test_a_draft_whose_row_has_no_token_fails_no_request():
    class NoTokenInDraftRows(ToyModel):
        def _sample(self, chunk, last):
            is_draft = chunk.is_decode and last > chunk.start + 1
            return SampledToken(-1) if is_draft else super()._sample(chunk, last)

    request = endless(make_request(0, [1, 2], 40))
    text = DraftText(np.array(expected_answer(request), np.int32))
    engine = NoTokenInDraftRows(
        toy_limits(64, 8, 16, 4, num_pages=99, num_lookup_tokens=7)
    ).engine()
    run(engine, replace(request, prompt=replace(request.prompt, draft_text=text)))
    assert engine.scheduler.totals["accepted_tokens"] > 10
