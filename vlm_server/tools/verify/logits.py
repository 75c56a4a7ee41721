"""Judges logits, and whether two ways of asking agree, by the tolerances of AWS's validation."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vlm_server.tools.verify.report import Check, Step
from vlm_server.tools.verify.serving import ServedAnswer
from vlm_server.tools.verify.trace import Array

TOLERANCE_BY_TOP = {5: 0.01, 50: 0.02, 1000: 0.03, None: 0.05}  # of the largest logit's size
ABSOLUTE_TOLERANCE = 1e-5
TIE = 0.001
MOST_RATIO = 1.5
MOST_RATIO_AT_WORST = 4  # so that a fault at a few positions is not lost in the average


class Judge:
    """Arrays are [positions, vocabulary], with every case's positions one after another."""

    def __init__(self, right: Array, yardstick: Array | None, alone: list[ServedAnswer]) -> None:
        """The positions are those of the replies."""
        self._right, self._alone = right, alone
        self._ranking = np.argsort(-right, 1)
        self._usual = None if yardstick is None else _centred(yardstick - right)
        self._served_ids = np.concatenate([np.asarray(reply.ids)[:, 1:] for reply in alone])
        usual = _columns(self._usual, self._ranking[:, :5])
        # Each of two tokens may be off, in opposite directions.
        self._tie = TIE if usual is None else max(TIE, 2 * float(abs(usual).max()))

    def logits(self, ours: Array) -> Iterator[Check]:
        errors = _centred(ours - self._right)
        for top, tolerance in TOLERANCE_BY_TOP.items():
            ids = self._ranking[:, :top]
            own, right = (np.take_along_axis(x, ids, 1) for x in (errors, self._right))
            name = f"top {top:,}" if top else "all"
            yield _within("logits", name, own, _columns(self._usual, ids), right, tolerance)
        gaps = ours.max(1) - np.take_along_axis(ours, self._ranking[:, :1], 1)[:, 0]
        gap, note = float(gaps.max()), f"the same at {(gaps == 0).sum()} of {len(gaps)} positions"
        yield Check("logits", "top token", gap <= self._tie, gap, self._tie, note=note)

    def as_served(self) -> Check:
        """The probe's graphs have more results than the server's, and are compiled apart."""
        served = np.concatenate([reply.logprobs[:, 1:] for reply in self._alone])
        right, usual = self._at_served(np.arange(len(served)))
        errors, name = _centred(served - right), f"top {served.shape[1]}, as served"
        return _within("logits", name, errors, usual, right, TOLERANCE_BY_TOP[5])

    def draws(self) -> Check:
        """Both sides were fed the served tokens, so nothing else would show a wrong choice."""
        drawn = np.concatenate([np.asarray(reply.ids)[:, :1] for reply in self._alone])
        said = np.concatenate([reply.logprobs[:, 0] for reply in self._alone])
        right = self._right - self._right.max(1, keepdims=True)
        behind = np.take_along_axis(right, drawn, 1)[:, 0]
        errors = -behind, abs(said - (behind - np.log(np.exp(right).sum(1))))
        error = float(np.max(errors))
        return Check("logits", "drawn tokens", error <= self._tie, error, self._tie)

    def agreement(self, name: str, replies: list[ServedAnswer], exactly: bool) -> Check:
        pairs = list(zip(replies, self._alone, strict=True))
        if any(_drawn(one) == _drawn(alone) and one.text != alone.text for one, alone in pairs):
            return Check("serving", name, False, note="the same tokens give another text")
        if all(a.tokens == b.tokens and np.array_equal(a.logprobs, b.logprobs) for a, b in pairs):
            return Check("serving", name, True, 0.0, note="the same bits")
        if any(one.logprobs.shape != alone.logprobs.shape for one, alone in pairs):
            return Check("serving", name, False, note="an answer has another length")
        errors, positions, first, gap = list[list[float]](), list[int](), 0, 0.0
        for one, alone in pairs:
            shared, own_gap = _until_parting(one, alone)
            errors += (_differences(one, alone, step) for step in range(shared))
            positions += range(first, first + shared)
            first, gap = first + len(alone.tokens), max(gap, own_gap)
        right, usual = self._at_served(np.array(positions))
        usual = None if usual is None else usual * math.sqrt(2)  # both answers have errors
        own = _centred(np.array(errors))
        check = _within("serving", name, own, usual, right, TOLERANCE_BY_TOP[5])
        if exactly:
            return Check("serving", name, False, check.error, 0.0, note="the bits differ")
        if gap > self._tie:
            return replace(check, passed=False, note="another token was drawn, and not at a tie")
        return check

    def _at_served(self, positions: Array) -> tuple[Array, Array | None]:
        """The right logits of the tokens that the server reported, and the yardstick's errors."""
        where = positions[:, None], self._served_ids[positions]
        return self._right[where], None if self._usual is None else _centred(self._usual[where])


def _within(
    step: Step, name: str, errors: Array, usual: Array | None, right: Array, tolerance: float
) -> Check:
    """Within the tolerance at every position, or else about as far off as the yardstick is."""

    def worst(x: Array) -> float:
        return float(((abs(x).max(1) - ABSOLUTE_TOLERANCE).clip(0) / abs(right).max(1)).max())

    def typical(x: Array) -> float:
        return float(np.sqrt(np.square(x).mean(1)).mean())

    error = worst(errors)
    if usual is None or not typical(usual):
        return Check(step, name, error <= tolerance, error, tolerance)
    ratio = typical(errors) / typical(usual)
    passed = error <= tolerance or (
        ratio <= MOST_RATIO and error <= MOST_RATIO_AT_WORST * worst(usual)
    )
    return Check(step, name, passed, error, tolerance, worst(usual), ratio, MOST_RATIO)


def _differences(one: ServedAnswer, alone: ServedAnswer, step: int) -> list[float]:
    """By token. One that `alone` does not list is taken to be as likely as its last."""
    theirs = list(zip(alone.tokens[step][1:], alone.logprobs[step, 1:], strict=True))
    return [
        min(
            (value - other for its, other in theirs if its == token),
            key=abs,
            default=value - theirs[-1][1],
        )
        for token, value in zip(one.tokens[step][1:], one.logprobs[step, 1:], strict=True)
    ]


def _until_parting(one: ServedAnswer, alone: ServedAnswer) -> tuple[int, float]:
    """The steps that follow the same tokens, and how far `alone` was from the other's last draw."""
    for step, (token, own) in enumerate(zip(_drawn(one), _drawn(alone), strict=True)):
        if token != own:
            tokens, logprobs = alone.tokens[step], alone.logprobs[step]
            value = logprobs[tokens.index(token)] if token in tokens else -math.inf
            return step + 1, float(logprobs[0] - value)
    return len(alone.tokens), 0.0


def _drawn(reply: ServedAnswer) -> list[bytes]:
    return [row[0] for row in reply.tokens]


def _centred(errors: Array) -> Array:
    """A constant added to a position's logits changes no probability."""
    return np.asarray(errors - errors.mean(1, keepdims=True))


def _columns(x: Array | None, ids: Array) -> Array | None:
    return None if x is None else np.take_along_axis(x, ids, 1)
