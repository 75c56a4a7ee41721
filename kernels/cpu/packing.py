"""Lays weights out as the matrix kernel reads them: see native/tile.h."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.backend import Linear
from vlm_server.kernels.memory import lazy_zeros

SLAB_VALUES = 64 << 20


class Packer:
    """Layers lie one after another in huge pages, in the order that they are read."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._room = torch.empty(0)

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool) -> Linear:
        outputs, inputs = weight.shape
        lanes = self._lanes
        weight = _padded(weight.bfloat16(), 1, lanes).contiguous()
        pairs = self._panels(weight.view(torch.int32), gated).unflatten(3, (-1, lanes // 2))
        blocks = pairs.permute(0, 3, 1, 4, 2)  # [panel, step, half, pair of terms, column]
        if bias is not None:
            bias = self._panels(bias.float()[:, None], gated).flatten().clone()
        return Linear(self._take(blocks.shape).copy_(blocks), bias, inputs, outputs)

    def _panels(self, rows: Tensor, gated: bool) -> Tensor:
        """[panel, half, column, ...]. A gate shares its panel with the values that it gates."""
        if gated:
            halves = _padded(rows.unflatten(0, (2, -1)), 1, self._lanes)
            return torch.unflatten(halves, 1, (-1, self._lanes)).transpose(0, 1)
        return torch.unflatten(_padded(rows, 0, 2 * self._lanes), 0, (-1, 2, self._lanes))

    def _take(self, shape: torch.Size) -> Tensor:
        count = math.prod(shape)
        if count > len(self._room):
            self._room = lazy_zeros(max(count, SLAB_VALUES), dtype=torch.int32, huge_pages=True)
        taken, self._room = self._room[:count], self._room[count:]
        return taken.view(shape)


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x
