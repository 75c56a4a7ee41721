"""Checks logits and the agreement of serving modes, with NxD Inference's tolerances."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vlm_server.tools.verify.report import Check, Step
from vlm_server.tools.verify.serving import ServedAnswer
from vlm_server.tools.verify.trace import Array

TOLERANCE_BY_TOP = {5: 0.01, 50: 0.02, 1000: 0.03, None: 0.05}  # relative to the largest logit
ABSOLUTE_TOLERANCE = 1e-5
TIE = 0.001  # logits that are this close count as tied
MAX_RATIO = 1.5  # of our typical error to the baseline's
# Our worst error may be at most this many times the baseline's worst. Without this limit, a fault
# at a few positions would be lost in the average.
MAX_WORST_RATIO = 4


class LogitChecker:
    """Compares logits. Arrays are [positions, vocabulary], with all cases concatenated."""

    def __init__(self, expected: Array, baseline: Array | None, single: list[ServedAnswer]) -> None:
        """`single` has the answers to requests sent one at a time.

        `expected` and `baseline` are transformers' logits in float32 and in the served precision,
        with one row for each token of those answers.
        """
        self._expected, self._single = expected, single
        self._ranking = np.argsort(-expected, 1)
        self._baseline_error = None if baseline is None else _centred(baseline - expected)
        self._served_ids = np.concatenate([np.asarray(answer.ids)[:, 1:] for answer in single])
        baseline_error = _columns(self._baseline_error, self._ranking[:, :5])
        # Logits within twice the baseline's largest error count as tied, because errors in opposite
        # directions could swap them.
        gap = 0.0 if baseline_error is None else 2 * float(abs(baseline_error).max())
        self._tie = max(TIE, gap)

    def logits(self, ours: Array) -> Iterator[Check]:
        errors = _centred(ours - self._expected)
        for top, tolerance in TOLERANCE_BY_TOP.items():
            ids = self._ranking[:, :top]
            our_errors, expected = (np.take_along_axis(x, ids, 1) for x in (errors, self._expected))
            name = f"top {top:,}" if top else "all"
            yield _within(
                "logits", name, our_errors, _columns(self._baseline_error, ids), expected, tolerance
            )
        gaps = ours.max(1) - np.take_along_axis(ours, self._ranking[:, :1], 1)[:, 0]
        gap, note = float(gaps.max()), f"the same at {(gaps == 0).sum()} of {len(gaps)} positions"
        yield Check("logits", "top token", gap <= self._tie, gap, self._tie, note=note)

    def as_served(self) -> Check:
        """Compares the logprobs that the server returned with transformers' logits.

        `logits` does not cover them: it checks the probe's graphs, which are compiled separately.
        """
        served = np.concatenate([answer.logprobs[:, 1:] for answer in self._single])
        expected, baseline_error = self._at_served(np.arange(len(served)))
        errors, name = _centred(served - expected), f"top {served.shape[1]}, as served"
        return _within("logits", name, errors, baseline_error, expected, TOLERANCE_BY_TOP[5])

    def draws(self) -> Check:
        """Checks that each sampled token is transformers' top one, or tied, with its logprob.

        Both models are fed the sampled tokens, so no other check would notice a wrong one.
        """
        sampled = np.concatenate([np.asarray(answer.ids)[:, :1] for answer in self._single])
        reported = np.concatenate([answer.logprobs[:, 0] for answer in self._single])
        expected = self._expected - self._expected.max(1, keepdims=True)
        below_best = np.take_along_axis(expected, sampled, 1)[:, 0]
        errors = -below_best, abs(reported - (below_best - np.log(np.exp(expected).sum(1))))
        error = float(np.max(errors))
        return Check("logits", "drawn tokens", error <= self._tie, error, self._tie)

    def agreement(self, name: str, answers: list[ServedAnswer], exactly: bool) -> Check:
        """Compares another serving mode's answers with those to single requests.

        With `exactly` their bits must be equal. Otherwise they may diverge at a tie.
        """
        pairs = list(zip(answers, self._single, strict=True))
        if any(
            _sampled_tokens(one) == _sampled_tokens(single) and one.text != single.text
            for one, single in pairs
        ):
            return Check("serving", name, False, note="the same tokens give another text")
        if all(a.tokens == b.tokens and np.array_equal(a.logprobs, b.logprobs) for a, b in pairs):
            return Check("serving", name, True, 0.0, note="the same bits")
        if any(one.logprobs.shape != single.logprobs.shape for one, single in pairs):
            return Check("serving", name, False, note="an answer has another length")
        errors, positions, first, gap = list[list[float]](), list[int](), 0, 0.0
        for one, single in pairs:
            shared, answer_gap = _common_prefix(one, single)
            errors += (_differences(one, single, step) for step in range(shared))
            positions += range(first, first + shared)
            first, gap = first + len(single.tokens), max(gap, answer_gap)
        expected, baseline_error = self._at_served(np.array(positions))
        if baseline_error is not None:
            baseline_error = baseline_error * math.sqrt(2)  # both answers have errors
        our_errors = _centred(np.array(errors))
        check = _within("serving", name, our_errors, baseline_error, expected, TOLERANCE_BY_TOP[5])
        if exactly:
            return Check("serving", name, False, check.error, 0.0, note="the bits differ")
        if gap > self._tie:
            return replace(check, passed=False, note="another token was drawn, and not at a tie")
        return check

    def _at_served(self, positions: Array) -> tuple[Array, Array | None]:
        """Returns the expected logits and the baseline's errors for the reported top tokens."""
        where = positions[:, None], self._served_ids[positions]
        errors = self._baseline_error
        return self._expected[where], None if errors is None else _centred(errors[where])


def _within(
    step: Step,
    name: str,
    errors: Array,
    baseline_error: Array | None,
    expected: Array,
    tolerance: float,
) -> Check:
    """Passes errors that are within the tolerance everywhere, or close to the baseline's."""

    def worst(x: Array) -> float:
        return float(((abs(x).max(1) - ABSOLUTE_TOLERANCE).clip(0) / abs(expected).max(1)).max())

    def typical(x: Array) -> float:
        return float(np.sqrt(np.square(x).mean(1)).mean())

    error = worst(errors)
    if baseline_error is None or not typical(baseline_error):
        return Check(step, name, error <= tolerance, error, tolerance)
    ratio = typical(errors) / typical(baseline_error)
    passed = error <= tolerance or (
        ratio <= MAX_RATIO and error <= MAX_WORST_RATIO * worst(baseline_error)
    )
    return Check(step, name, passed, error, tolerance, worst(baseline_error), ratio, MAX_RATIO)


def _differences(one: ServedAnswer, single: ServedAnswer, step: int) -> list[float]:
    """Returns the logprob of each top token in `one` minus that token's logprob in `single`.

    A token that is not among the top tokens of `single` is compared with the lowest of them.
    """
    theirs = list(zip(single.tokens[step][1:], single.logprobs[step, 1:], strict=True))
    return [
        min(
            (value - other for other_token, other in theirs if other_token == token),
            key=abs,
            default=value - theirs[-1][1],
        )
        for token, value in zip(one.tokens[step][1:], one.logprobs[step, 1:], strict=True)
    ]


def _common_prefix(one: ServedAnswer, single: ServedAnswer) -> tuple[int, float]:
    """Returns the number of steps with equal context, and the logprob gap where they diverge."""
    pairs = zip(_sampled_tokens(one), _sampled_tokens(single), strict=True)
    for step, (token, single_token) in enumerate(pairs):
        if token != single_token:
            tokens, logprobs = single.tokens[step], single.logprobs[step]
            value = logprobs[tokens.index(token)] if token in tokens else -math.inf
            return step + 1, float(logprobs[0] - value)
    return len(single.tokens), 0.0


def _sampled_tokens(answer: ServedAnswer) -> list[bytes]:
    return [row[0] for row in answer.tokens]


def _centred(errors: Array) -> Array:
    """Subtracts each position's mean, since a constant offset changes no probability."""
    return np.asarray(errors - errors.mean(1, keepdims=True))


def _columns(x: Array | None, ids: Array) -> Array | None:
    return None if x is None else np.take_along_axis(x, ids, 1)
