"""What the packers share: the formats' numbers, panels, and the memory for packed layers."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.memory import huge_page_buffer

SLAB_BYTES = 256 << 20
CACHE_LINE = 64


class PackedFormat(IntEnum):
    """The format that a layer is multiplied in, numbered as in native/packed_linear.h."""

    BF16 = 0
    W8A16 = 1
    W8A8 = 2  # with a Hadamard transform: see native/w8a8.h
    W16A16 = 3  # faster than floats on processors without a BF16 instruction
    GROUPED_A8 = 4  # see native/grouped_a8_tile.h
    GROUPED_A16 = 5  # see native/grouped_a16_tile.h


class Storage(IntEnum):
    """How a layer's weights lie in memory, numbered as in native/packed_linear.h."""

    AS_MULTIPLIED = 0
    UINT4 = 1
    UINT8 = 2
    FP8 = 3


class Slabs:
    """Places tensors one after another in huge pages, in the order in which they are read."""

    def __init__(self) -> None:
        self._free = torch.empty(0)

    def allocate_like(self, like: Tensor, alignment: int = CACHE_LINE) -> Tensor:
        size = like.nbytes
        start = -self._free.data_ptr() % alignment
        if start + size > len(self._free):
            self._free, start = huge_page_buffer(max(size, SLAB_BYTES)), 0
        taken, self._free = self._free[start : start + size], self._free[start + size :]
        return taken.view(like.dtype).view(like.shape)

    def copy(self, tensor: Tensor, alignment: int = CACHE_LINE) -> Tensor:
        return self.allocate_like(tensor, alignment).copy_(tensor)


def to_panels(rows: Tensor, gated: bool, lanes: int) -> Tensor:
    """Splits rows into [panel, half, column, ...]. A gated panel is gates, then values."""
    if gated:
        halves = padded(rows.unflatten(0, (2, -1)), 1, lanes)
        return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1)
    return torch.unflatten(padded(rows, 0, 2 * lanes), 0, (-1, 2, lanes))


def packed_bias(bias: Tensor | None, gated: bool, lanes: int) -> Tensor | None:
    return (
        None if bias is None else to_panels(bias.float()[:, None], gated, lanes).flatten().clone()
    )


def interleaved_scales(scales: Tensor, interleave: int) -> Tensor:
    """Reorders [panel, half, column, group] scales for the kernels' load_term."""
    return torch.unflatten(scales, 2, (-1, interleave)).permute(0, 4, 2, 1, 3)


def padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x
