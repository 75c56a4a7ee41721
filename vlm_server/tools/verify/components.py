"""Compares our model's intermediate values (components) with transformers', earliest first."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vlm_server.tools.verify import trace
from vlm_server.tools.verify.report import Check
from vlm_server.tools.verify.trace import Array, Component

Components = dict[Component, Array]
# The largest difference allowed in any value. One 8-bit pixel level is about 0.008.
EXACT = {trace.TOKEN_IDS: 0.0, trace.PIXELS: 1e-5, trace.POSITIONS: 0.0, trace.WINDOW_MASK: 0.0}
TOLERANCE = 1e-3  # for the mean of the rows' relative errors
MAX_RATIO = 2.0  # of that mean to the baseline's


def judge(
    names: Sequence[str],
    ours: Sequence[Components],
    expected: Sequence[Components],
    baseline: Sequence[Components] | None = None,
) -> Iterator[Check]:
    """Yields a check for each component. Each sequence has one entry for each case.

    Errors accumulate from layer to layer, in our model and in the bfloat16 baseline alike. So an
    error above TOLERANCE still passes if it is at most MAX_RATIO times the baseline's.
    """
    fullest_first = sorted(expected, key=len, reverse=True)
    for component in dict.fromkeys(component for case in fullest_first for component in case):
        cases = [index for index, case in enumerate(expected) if component in case]
        mismatches = (
            _shape_mismatch(ours[n].get(component), expected[n][component], names[n]) for n in cases
        )
        if note := next(filter(None, mismatches), ""):
            yield Check("components", component.name, False, note=note, group=component.group)
        elif component in EXACT:
            yield _check_exact(
                component, {names[n]: ours[n][component] - expected[n][component] for n in cases}
            )
        else:
            compared = None if component.is_float32 else baseline
            errors = (
                [_relative(side[n][component], expected[n][component]) for n in cases]
                if side
                else []
                for side in (ours, compared)
            )
            yield _check_relative(component, *errors)


def _shape_mismatch(ours: Array | None, expected: Array, case: str) -> str:
    if ours is None:
        return "our model has no tap of this name"
    if ours.shape != expected.shape:
        return f"{list(ours.shape)} and not {list(expected.shape)}, with {case}"
    return ""


def _check_exact(component: Component, differences: dict[str, Array]) -> Check:
    by_row = {case: np.nan_to_num(abs(x).max(1), nan=math.inf) for case, x in differences.items()}
    error, tolerance = max(float(rows.max()) for rows in by_row.values()), EXACT[component]
    wrong = ((case, np.flatnonzero(rows > tolerance)) for case, rows in by_row.items())
    note = next((f"from row {rows[0]}, with {case}" for case, rows in wrong if len(rows)), "")
    return Check(
        "components", component.name, not note, error, tolerance, note=note, group=component.group
    )


def _check_relative(component: Component, ours: list[Array], baseline: list[Array]) -> Check:
    """Checks the mean error over rows, since rounding can route a single row to another expert."""
    error = float(np.concatenate(ours).mean())
    baseline_error = float(np.concatenate(baseline).mean()) if baseline else None
    ratio = error / baseline_error if baseline_error else None
    passed = error <= TOLERANCE or (ratio is not None and ratio <= MAX_RATIO)
    figures = error, TOLERANCE, baseline_error, ratio, MAX_RATIO if baseline_error else None
    return Check("components", component.name, passed, *figures, group=component.group)


def _relative(x: Array, expected: Array) -> Array:
    """Returns each row's error relative to that row's norm.

    Rows are scaled separately, because the first token's norm can be 1,000 times the others'.
    """
    sizes = np.maximum(np.linalg.norm(expected, axis=1), 1e-12)
    return np.asarray(np.linalg.norm(x - expected, axis=1) / sizes)
