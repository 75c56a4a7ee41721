"""Lays weights out as the matrix kernel reads them: see native/tile.h."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.backend import Linear, Rounding
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.kernels.quantization import to_int8

SLAB_BYTES = 256 << 20
SPREAD = 32  # inputs that are mixed before they are rounded: see native/operands.h


class Layout(IntEnum):
    BF16 = 0
    INT8 = 1
    TWINS = 2


class Packer:
    """Layers lie one after another in huge pages, in the order that they are read."""

    def __init__(self, lanes: int, multiplies_bytes: bool) -> None:
        self._lanes, self._multiplies_bytes = lanes, multiplies_bytes
        self._room = torch.empty(0)

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool, rounding: Rounding) -> Linear:
        outputs, inputs = weight.shape
        lanes, scales = self._lanes, None
        if rounding == "weights":
            layout, (units, scales) = Layout.INT8, to_int8(_padded(weight, 1, lanes))
        elif rounding == "both" and self._multiplies_bytes:
            layout, (units, scales) = Layout.TWINS, to_int8(_padded(weight, 1, SPREAD), _spread)
            units = (units ^ -128).contiguous().view(torch.int32)
        else:
            layout, units = Layout.BF16, _padded(weight.bfloat16(), 1, lanes)
            units = units.contiguous().view(torch.int32)
        units_per_step = lanes if layout == Layout.INT8 else lanes // 2
        blocks = self._panels(units, gated).unflatten(3, (-1, units_per_step))
        blocks = blocks.permute(0, 3, 1, 4, 2)  # [panel, step, half, unit, column]
        bias, scales = self._by_column(bias, gated), self._by_column(scales, gated)
        return Linear(self._take(blocks).copy_(blocks), bias, inputs, outputs, scales, layout)

    def _by_column(self, values: Tensor | None, gated: bool) -> Tensor | None:
        if values is None:
            return None
        return self._panels(values.float()[:, None], gated).flatten().clone()

    def _panels(self, rows: Tensor, gated: bool) -> Tensor:
        """[panel, half, column, ...]. A gate shares its panel with the values that it gates."""
        if gated:
            halves = _padded(rows.unflatten(0, (2, -1)), 1, self._lanes)
            return torch.unflatten(halves, 1, (-1, self._lanes)).transpose(0, 1)
        return torch.unflatten(_padded(rows, 0, 2 * self._lanes), 0, (-1, 2, self._lanes))

    def _take(self, like: Tensor) -> Tensor:
        size = like.nbytes
        if size > len(self._room):
            self._room = lazy_zeros(max(size, SLAB_BYTES), dtype=torch.uint8, huge_pages=True)
        taken, self._room = self._room[:size], self._room[size:]
        return taken.view(like.dtype).view(like.shape)


def _spread(rows: Tensor) -> Tensor:
    hadamard = torch.ones(1, 1)
    while len(hadamard) < SPREAD:
        hadamard = torch.kron(torch.tensor([[0.5, 0.5], [0.5, -0.5]]), hadamard)
    return (rows.view(-1, SPREAD) @ hadamard).view(rows.shape)


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x
