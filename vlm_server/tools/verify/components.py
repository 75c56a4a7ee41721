"""Judges each component, in the order in which they are computed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vlm_server.tools.verify import trace
from vlm_server.tools.verify.report import Check
from vlm_server.tools.verify.trace import Array, Place

Components = dict[Place, Array]
# The largest difference in any one value. A pixel's level is about 0.008.
EXACT = {trace.TOKEN_IDS: 0.0, trace.PIXELS: 1e-5, trace.POSITIONS: 0.0}
IN_FLOAT32 = (trace.ANGLES, trace.VISION_ANGLES)  # whatever the settings
TOLERANCE = 1e-3
MOST_RATIO = 2.0


def judge(
    names: Sequence[str],
    ours: Sequence[Components],
    right: Sequence[Components],
    yardstick: Sequence[Components] | None = None,
) -> Iterator[Check]:
    """Each list has an entry for each case. Errors add up, in ours and the yardstick's alike."""
    fullest_first = sorted(right, key=len, reverse=True)
    for place in dict.fromkeys(place for case in fullest_first for place in case):
        cases = [index for index, case in enumerate(right) if place in case]
        misfits = (_misfit(ours[n].get(place), right[n][place], names[n]) for n in cases)
        if note := next(filter(None, misfits), ""):
            yield Check("components", place.name, False, note=note, group=place.group)
        elif place in EXACT:
            yield _exactly(place, {names[n]: ours[n][place] - right[n][place] for n in cases})
        else:
            rough = yardstick if place not in IN_FLOAT32 else None
            errors = (
                [_relative(side[n][place], right[n][place]) for n in cases] if side else []
                for side in (ours, rough)
            )
            yield _nearly(place, *errors)


def _misfit(ours: Array | None, right: Array, case: str) -> str:
    if ours is None:
        return "we do not compute it"
    if ours.shape != right.shape:
        return f"{list(ours.shape)} and not {list(right.shape)}, with {case}"
    return ""


def _exactly(place: Place, differences: dict[str, Array]) -> Check:
    by_row = {case: np.nan_to_num(abs(x).max(1), nan=math.inf) for case, x in differences.items()}
    error, tolerance = max(float(rows.max()) for rows in by_row.values()), EXACT[place]
    wrong = ((case, np.flatnonzero(rows > tolerance)) for case, rows in by_row.items())
    note = next((f"from row {rows[0]}, with {case}" for case, rows in wrong if len(rows)), "")
    return Check("components", place.name, not note, error, tolerance, note=note, group=place.group)


def _nearly(place: Place, ours: list[Array], yardstick: list[Array]) -> Check:
    """By the mean over rows, since a mixture's router may send any one row to another expert."""
    error = float(np.concatenate(ours).mean())
    usual = float(np.concatenate(yardstick).mean()) if yardstick else None
    ratio = error / usual if usual else None
    passed = error <= TOLERANCE or (ratio is not None and ratio <= MOST_RATIO)
    figures = error, TOLERANCE, usual, ratio, MOST_RATIO if usual else None
    return Check("components", place.name, passed, *figures, group=place.group)


def _relative(x: Array, right: Array) -> Array:
    """For each row by itself: a first token's values can be a thousand times the others'."""
    sizes = np.maximum(np.linalg.norm(right, axis=1), 1e-12)
    return np.asarray(np.linalg.norm(x - right, axis=1) / sizes)
