"""Lays weights out as the matrix kernel reads them: see native/tile.h."""

from enum import IntEnum
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.backend import Linear, Rounding
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.kernels.quantization import GROUP, to_int8

SLAB_BYTES = 256 << 20
CACHE_LINE = 64
SPREAD = 32  # inputs that are mixed before they are rounded: see native/operands.h


class Format(IntEnum):
    """As in native/product.h."""

    BF16 = 0
    INT8 = 1
    TWINS = 2  # bytes in pairs, for activations that are rounded to bytes too


class Packer:
    """Layers lie one after another in huge pages, in the order that they are read."""

    def __init__(self, lanes: int, multiplies_bytes: bool) -> None:
        self._lanes, self._multiplies_bytes = lanes, multiplies_bytes
        self._abreast = 1 if lanes == 16 else 4
        self._room = torch.empty(0)

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool, rounding: Rounding) -> Linear:
        outputs, inputs = weight.shape
        layout, values, scales = self._values(weight, rounding)
        blocks = self._blocks(self._panels(values, gated), layout)
        if scales is not None:
            scales = torch.unflatten(self._panels(scales, gated), 2, (-1, self._abreast))
            scales = scales.permute(0, 4, 2, 1, 3)  # as a block's terms, with a half for a term
            scales = self._blank(scales).copy_(scales)
        if bias is not None:
            bias = self._panels(bias.float()[:, None], gated).flatten().clone()
        return Linear(blocks, bias, inputs, outputs, scales, layout)

    def _values(self, weight: Tensor, rounding: Rounding) -> tuple[Format, Tensor, Tensor | None]:
        if rounding == "weights":
            integers, scales = to_int8(weight)
            return Format.INT8, integers.flatten(1), scales
        if rounding == "both" and self._multiplies_bytes:
            whole_row = weight.shape[1] + -weight.shape[1] % SPREAD
            integers, scales = to_int8(weight, whole_row, _spread)
            return Format.TWINS, integers.flatten(1) ^ -128, scales
        return Format.BF16, _padded(weight.bfloat16(), 1, self._lanes), None

    def _blocks(self, panels: Tensor, layout: Format) -> Tensor:
        """Gathers each panel's values, which is four times as quick as a permuted copy."""
        abreast, units, terms = {  # a unit is the terms that a lane takes in at once
            Format.BF16: (self._abreast, self._lanes // 2, 2),
            Format.INT8: (1, GROUP // 2, 2),
            Format.TWINS: (1, self._lanes // 2, 4),
        }[layout]
        rows = panels.flatten(1)
        order = torch.arange(rows.shape[1]).view(
            2, self._lanes // abreast, abreast, -1, units, terms
        )
        order = order.permute(3, 0, 4, 1, 5, 2)  # [step, half, unit, columns, term, abreast]
        return torch.gather(rows, 1, order.flatten().expand_as(rows), out=self._blank(rows))

    def _panels(self, rows: Tensor, gated: bool) -> Tensor:
        """[panel, half, column, ...]. A gate shares its panel with the values that it gates."""
        if gated:
            halves = _padded(rows.unflatten(0, (2, -1)), 1, self._lanes)
            return torch.unflatten(halves, 1, (-1, self._lanes)).transpose(0, 1)
        return torch.unflatten(_padded(rows, 0, 2 * self._lanes), 0, (-1, 2, self._lanes))

    def _blank(self, like: Tensor) -> Tensor:
        size = like.nbytes
        if size > len(self._room):
            self._room = lazy_zeros(max(size, SLAB_BYTES), dtype=torch.uint8, huge_pages=True)
        taken, self._room = self._room[:size], self._room[size + -size % CACHE_LINE :]
        return taken.view(like.dtype).view(like.shape)


def _spread(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, SPREAD) @ _hadamard(SPREAD)).view(rows.shape)


@cache
def _hadamard(size: int) -> Tensor:
    halves = torch.tensor([[0.5, 0.5], [0.5, -0.5]])
    return torch.kron(halves, _hadamard(size // 2)) if size > 2 else halves


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x
