"""Rotary positions on three axes: time, height and width. Text has the same on all three."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

AXES = 3


def frequency_axes(head_dim: int, sections: tuple[int, ...] | None) -> NDArray[np.int32]:
    """Interleaved M-RoPE: the axes take turns, and time gets what the others leave."""
    axes = np.zeros(head_dim // 2, np.int32)
    for axis, count in enumerate(sections or ()):
        axes[axis : AXES * count : AXES] = axis
    return axes


def text_positions(first: int, count: int) -> NDArray[np.int32]:
    return np.arange(first, first + count, dtype=np.int32).repeat(AXES).reshape(count, AXES)


def prompt_positions(length: int, planes: Iterable[tuple[int, int, int]]) -> NDArray[np.int32]:
    """[length, AXES]. Each plane is (offset, rows, columns): tokens that are laid out in 2-D."""
    positions = text_positions(0, length)
    for offset, rows, columns in planes:
        end = offset + rows * columns
        positions[offset:end] = (
            positions[offset] + np.indices((1, rows, columns)).reshape(AXES, -1).T
        )
        positions[end:] -= rows * columns - max(rows, columns)
    return positions
