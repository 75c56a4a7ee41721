"""How kernels read a matrix: as floats, FP8, or integers of eight or four bits.

Quantized weights stay at their size in memory, and each tile is dequantized in registers. The
layouts are the reference ops', except that `input_order` gives each column's input.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.cuda.dot import dot
from vlm_server.kernels.cuda.fp8 import widen
from vlm_server.kernels.hadamard import HADAMARD_SIZE
from vlm_server.kernels.layers import Linear

TRANSFORMS_AT_ONCE = 16


class MatrixArguments(NamedTuple):
    """The arguments that `load_weights` takes to describe a matrix."""

    values: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    columns: int  # the inputs, padded to whole groups
    per_element: int  # the weights in one element of `values`
    group_size: int

    @classmethod
    def of(cls, layer: Linear) -> "MatrixArguments":
        if layer.scales is not None:  # signed int8, as [outputs, groups, group size]
            _, groups, size = layer.weight.shape
            return cls(layer.weight, layer.scales, None, groups * size, 1, size)
        per_element = 2 if layer.bits == 4 else 1
        sizes = layer.weight.shape[1] * per_element, per_element, layer.group_size
        return cls(layer.weight, layer.group_scales, layer.zero_points, *sizes)


def is_quantized(layer: Linear) -> bool:
    return bool(layer.bits) or layer.scales is not None


def transforms_inputs(layer: Linear) -> bool:
    return layer.hadamard or layer.input_order is not None or layer.input_scales is not None


def inputs_for(x: Tensor, layer: Linear) -> Tensor:
    """Reorders, scales and transforms the rows of `x` to suit the layer's stored columns."""
    if not transforms_inputs(layer):
        return x
    columns = MatrixArguments.of(layer).columns
    out, tile = x.new_empty(len(x), columns), (TRANSFORMS_AT_ONCE, HADAMARD_SIZE)
    _transform[(len(x), triton.cdiv(columns, TRANSFORMS_AT_ONCE * HADAMARD_SIZE))](
        x, layer.input_order, layer.input_scales, out, x.shape[1], columns, layer.hadamard, *tile
    )
    return out


@triton.jit
def load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    COLUMNS: tl.constexpr,
    PER_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns BLOCK columns of `rows` from column `first` on, with zeros after the last column.

    `rows` is int64, and all of them exist. `first` is a multiple of BLOCK.
    """
    WIDTH: tl.constexpr = COLUMNS // PER_ELEMENT
    elements = first // PER_ELEMENT + tl.arange(0, BLOCK // PER_ELEMENT)[None, :]
    tile = tl.load(values + rows[:, None] * WIDTH + elements, elements < WIDTH, 0.0)
    if scales is not None:
        if PER_ELEMENT == 2:
            tile = tl.interleave(tile & 15, tile >> 4)
        # UNIT is the largest power of two that divides both, so a unit lies within one group.
        UNIT: tl.constexpr = (GROUP | BLOCK) & -(GROUP | BLOCK)
        units = first + UNIT * tl.arange(0, BLOCK // UNIT)[None, :]
        groups = rows[:, None] * (COLUMNS // GROUP) + units // GROUP
        tile = tl.reshape(tile, [rows.shape[0], BLOCK // UNIT, UNIT])
        if zero_points is None:
            steps = widen(tile, tl.float32)
        else:
            # These are the bits of 2**19 + value, which is faster than a conversion. At that size
            # float32 has steps of 1/16, so a zero point is subtracted exactly.
            biased = (0x49000000 | (tile.to(tl.int32) << 4)).to(tl.float32, bitcast=True)
            zeros = tl.load(zero_points + groups, units < COLUMNS, 0).to(tl.float32)
            steps = biased - (zeros + 524288.0)[:, :, None]
        steps *= tl.load(scales + groups, units < COLUMNS, 0).to(tl.float32)[:, :, None]
        tile = tl.reshape(steps, [rows.shape[0], BLOCK])
    return tile


@triton.jit
def _transform(
    x: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HADAMARD: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    columns = (tl.program_id(1) * COUNT + tl.arange(0, COUNT)[:, None]) * SIZE + lanes[None, :]
    mask, inputs = columns < COLUMNS, columns
    if order is not None:
        inputs = tl.load(order + columns, mask, -1)
    values = tl.load(x + row * INPUTS + inputs, (inputs >= 0) & (inputs < INPUTS), 0).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + columns, mask, 0)
    if HADAMARD:
        # Entry (i, j) of the matrix is -1 if i and j have an odd number of bits in common.
        common = lanes[:, None] & lanes[None, :]
        for level in tl.static_range(3):
            common ^= common >> (1 << level)
        values = dot(values, 1 - 2 * (common & 1).to(tl.float32), None)
    tl.store(out + row * COLUMNS + columns, values, mask)
