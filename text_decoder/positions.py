"""Computes tokens' M-RoPE positions, on three axes: time, height and width.

A text token has the same position on all three axes.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

MROPE_AXES = 3


def text_positions(first: int, count: int) -> NDArray[np.int32]:
    return (
        np.arange(first, first + count, dtype=np.int32)
        .repeat(MROPE_AXES)
        .reshape(count, MROPE_AXES)
    )


def grid_positions(times: Sequence[int], rows: int, columns: int) -> NDArray[np.int32]:
    """Returns the positions of frames of rows x columns tokens, one frame at each of `times`."""
    positions = np.indices((len(times), rows, columns), np.int32).reshape(MROPE_AXES, -1).T
    positions[:, 0] = np.repeat(times, rows * columns)
    return positions


def prompt_positions(
    length: int, runs: Iterable[tuple[int, NDArray[np.int32]]]
) -> NDArray[np.int32]:
    """Returns a prompt's positions as [length, MROPE_AXES].

    Each of `runs` describes consecutive media tokens: their offset in the prompt, and their
    positions relative to the run's start. The text after a run resumes one past the run's largest
    position on any axis.
    """
    positions = text_positions(0, length)
    for offset, relative in runs:
        end = offset + len(relative)
        positions[offset:end] = positions[offset] + relative
        positions[end:] += relative.max() + 1 - len(relative)
    return positions
