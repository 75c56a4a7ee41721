"""Tokens' M-RoPE positions on three axes: time, height and width. Text has one value on all."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

MROPE_AXES = 3


def text_positions(first: int, count: int) -> NDArray[np.int32]:
    return (
        np.arange(first, first + count, dtype=np.int32)
        .repeat(MROPE_AXES)
        .reshape(count, MROPE_AXES)
    )


def prompt_positions(length: int, planes: Iterable[tuple[int, int, int]]) -> NDArray[np.int32]:
    """[length, AXES]. Each plane is (offset, rows, columns): tokens that are laid out in 2-D."""
    positions = text_positions(0, length)
    for offset, rows, columns in planes:
        end = offset + rows * columns
        positions[offset:end] = (
            positions[offset] + np.indices((1, rows, columns)).reshape(MROPE_AXES, -1).T
        )
        positions[end:] -= rows * columns - max(rows, columns)
    return positions
