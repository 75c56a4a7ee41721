"""The pass criteria of `verify`, on synthetic logits and components."""

import json

import numpy as np
import pytest

from vlm_server.tools.verify import components, trace
from vlm_server.tools.verify.logits import LogitChecker
from vlm_server.tools.verify.report import Check, Report
from vlm_server.tools.verify.serving import ServedAnswer

POSITIONS, VOCABULARY = 64, 3000


def noise(size, seed, shape=(POSITIONS, VOCABULARY)):
    return np.random.default_rng(seed).normal(0, size, shape)


RIGHT = noise(3, seed=0)


def served_answer(logits):
    likeliest = np.argsort(-logits, 1)[:, :20]
    ids = np.concatenate([likeliest[:, :1], likeliest], 1)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    tokens = [[b"%d " % one for one in row] for row in ids]
    text = b"".join(row[0] for row in tokens).decode()
    return ServedAnswer(text, tokens, np.take_along_axis(logprobs, ids, 1), 0, ids)


def checker(baseline_noise=None, served=RIGHT):
    baseline = None if baseline_noise is None else RIGHT + noise(baseline_noise, seed=1)
    return LogitChecker(RIGHT, baseline, [served_answer(served)])


def failures(checks):
    return [check.name for check in checks if not check.passed]


def test_a_constant_offset_is_no_error():
    assert not failures(checker().logits(RIGHT + noise(50, 2, (POSITIONS, 1))))


@pytest.mark.parametrize(
    ("rank", "tolerance", "name"),
    [(4, 0.01, "top 5"), (49, 0.02, "top 50"), (999, 0.03, "top 1,000"), (1000, 0.05, "all")],
)
def test_each_tolerance_holds_for_its_own_tokens(rank, tolerance, name):
    size = RIGHT[7].max() if rank < 1000 else abs(RIGHT[7]).max()
    for fraction, expected in (0.95, []), (1.05, [name]):
        ours = RIGHT.copy()
        ours[7, np.argsort(-RIGHT[7])[rank]] -= fraction * tolerance * size
        assert failures(checker().logits(ours)) == expected


def test_an_error_like_the_baselines_passes_and_twice_that_fails():
    like, twice = (RIGHT + noise(size, seed=2) for size in (0.3, 0.6))
    assert not failures(checker(0.3).logits(like))
    assert "all" in failures(checker().logits(like))
    assert {"top 5", "top 50", "top 1,000", "all"} <= {*failures(checker(0.3).logits(twice))}


def test_one_wrong_position_or_one_nan_does_not_hide_among_the_right_ones():
    wrong, not_a_number = RIGHT.copy(), RIGHT.copy()
    wrong[20], not_a_number[20, 5] = RIGHT[21], np.nan
    assert "top token" in failures(checker(0.05).logits(wrong))
    assert len(failures(checker(0.05).logits(not_a_number))) == 5


def test_the_servers_own_figures_are_judged_too():
    assert checker(0.05, served=RIGHT + noise(0.05, seed=2)).as_served().passed
    assert not checker(0.05, served=RIGHT + noise(0.5, seed=2)).as_served().passed


def test_a_wrong_draw_or_an_unnormalised_logprob_fails():
    good = served_answer(RIGHT + noise(0.05, seed=2))
    last = good._replace(ids=good.ids[:, ::-1], logprobs=good.logprobs[:, ::-1])
    answers = good, last, good._replace(logprobs=good.logprobs + 5)
    verdicts = [
        LogitChecker(RIGHT, RIGHT + noise(0.05, 1), [one]).draws().passed for one in answers
    ]
    assert verdicts == [True, False, False]


def test_a_few_noisy_positions_are_not_lost_in_the_average():
    ours = RIGHT + noise(0.02, seed=2)
    ours[::32] += noise(1, seed=3)[::32]
    assert "top 50" in failures(checker(0.05).logits(ours))


def test_serving_modes_must_list_the_same_tokens():
    expected = served_answer(RIGHT)
    swapped = expected._replace(tokens=[[*row[:2], *row[:1:-1]] for row in expected.tokens])
    assert not checker(0.05).agreement("", [swapped], exactly=False).passed


def test_serving_modes_agree_to_the_bit_or_within_the_tolerance():
    near, far = (served_answer(RIGHT * scale) for scale in (1.000001, 1.2))
    assert checker().agreement("", [served_answer(RIGHT)], exactly=True).passed
    assert not checker().agreement("", [near], exactly=True).passed
    assert checker().agreement("", [near], exactly=False).passed
    assert not checker(0.01).agreement("", [far], exactly=False).passed
    assert (
        not checker().agreement("", [served_answer(RIGHT)._replace(text="")], exactly=False).passed
    )
    assert not checker().agreement("", [served_answer(RIGHT[:-1])], exactly=False).passed


@pytest.mark.parametrize(("gap", "passes"), [(0.0005, True), (0.5, False)])
def test_answers_may_diverge_only_at_a_tie(gap, passes):
    second, first = np.argsort(RIGHT[9])[-2:]
    single = RIGHT.copy()
    single[9, first] = single[9, second] + gap
    other = np.concatenate([single[:10], noise(3, seed=5)[10:]])  # after that, anything
    other[9, [first, second]] = single[9, [second, first]]
    assert (
        checker(served=single).agreement("", [served_answer(other)], exactly=False).passed == passes
    )


def test_components_are_judged_row_by_row_in_their_order():
    layers = [trace.Component(f"decoder layer {index} MLP", "") for index in range(4)]
    x = noise(1, seed=0, shape=(50, 64))
    x[0] *= 1e4  # as a real model's first token
    expected = dict.fromkeys(layers, x)
    baseline = dict.fromkeys(layers, x * 1.01)
    off = np.concatenate([x[:1], x[1:] * 1.03])
    ours = dict(zip(layers, [x * 0.985, off, x[1:]], strict=False))
    report = Report("", False, checks=list(components.judge(["a"], [ours], [expected], [baseline])))
    assert [check.passed for check in report.checks] == [True, False, False, False]
    assert report.first_divergence == "decoder layer 1 MLP"
    assert [check.note for check in report.checks[2:]] == [
        "[49, 64] and not [50, 64], with a",
        "our model has no tap of this name",
    ]
    assert not next(components.judge(["a"], [ours], [expected])).passed


def test_the_json_has_no_nan():
    report = Report("", False, checks=[Check("logits", "all", False, float("nan"))])
    assert json.loads(json.dumps(report.json(), allow_nan=False))["checks"][0]["error"] is None
