"""Rotary positions on three axes: time, height and width. Text has the same on all three."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from vlm_server.text_decoder.config import DecoderConfig

MROPE_AXES = 3


def frequencies(config: DecoderConfig) -> NDArray[np.float32]:
    """[head_dim / 2], in radians a position."""
    rates = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_scaling:
        # Those that turned seldom within the original context are slowed; the fast ones stay.
        factor, few, many, context = config.rope_scaling
        rates *= np.interp(context * rates / (2 * np.pi), [few, many], [1 / factor, 1])
    return np.array(rates, np.float32)


def frequency_axes(head_dim: int, sections: tuple[int, ...] | None) -> NDArray[np.int32]:
    """Interleaved M-RoPE: the axes take turns, and time gets what the others leave."""
    axes = np.zeros(head_dim // 2, np.int32)
    for axis, count in enumerate(sections or ()):
        axes[axis : MROPE_AXES * count : MROPE_AXES] = axis
    return axes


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
