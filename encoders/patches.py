"""Cuts a view into patches and normalizes them.

Patches are ordered token by token. The patches of one token are then consecutive rows, so merging
them is a reshape.
"""

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Grid


def cut(frames: list[Image], grid: Grid, patch_size: int) -> NDArray[np.uint8]:
    """Returns a view's pixels as [patches, channels, frames * patch_size**2]."""
    rows, columns = grid.merged
    merge = grid.merge_size
    # A view need not be a whole number of patches. The remaining pixels are dropped.
    pixels = np.stack([np.asarray(frame) for frame in frames])[
        :, : grid.rows * patch_size, : grid.columns * patch_size
    ]
    squares = pixels.reshape(-1, rows, merge, patch_size, columns, merge, patch_size, 3)
    ordered = np.ascontiguousarray(squares.transpose(1, 4, 2, 5, 7, 0, 3, 6))
    return ordered.reshape(grid.patches, 3, -1)


def normalize(patches: NDArray[np.uint8], config: VisionConfig, out: NDArray[np.float32]) -> None:
    """Writes normalized patches into `out`. A still image is repeated for each frame of a patch."""
    scale, shift = scale_and_shift(patches, config)
    frames = out.reshape(len(patches), 3, -1, patches.shape[2])
    np.multiply(patches[:, :, None], scale, out=frames)
    frames -= shift


def scale_and_shift(patches: NDArray[np.uint8], config: VisionConfig) -> NDArray[np.float32]:
    """Returns [2, channels, 1, pixels], such that a normalized value is byte * scale - shift."""
    pixels = patches.shape[2]
    is_video = pixels > config.patch_size**2
    mean, std = np.array(config.video_normalization if is_video else config.image_normalization)
    both = np.array([1 / (255 * std), mean / std], np.float32)
    return both[:, :, None, None].repeat(pixels, 3)


def coordinates(grid: Grid) -> NDArray[np.int32]:
    """Returns the row and the column of each patch, as [patches, 2]."""
    merge = grid.merge_size
    row, column, row_within, column_within = np.indices((*grid.merged, merge, merge), np.int32)
    return np.stack([row * merge + row_within, column * merge + column_within], -1).reshape(-1, 2)
