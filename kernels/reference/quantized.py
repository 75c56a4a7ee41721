"""Keeps `QuantizedWeights` in four or eight bits, and dequantizes their rows inside an op."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.hadamard import hadamard
from vlm_server.kernels.layers import Linear, QuantizedWeights


def pack(weights: QuantizedWeights, place: Callable[[Tensor], Tensor], has_fp8: bool) -> Linear:
    """Returns the layer without its bias. Its `input_order` holds each input's column.

    Without `has_fp8`, FP8 values are stored as plain bytes.
    """
    values, zero_points, order = weights.values, weights.zero_points, weights.input_order
    if weights.bits == 4:
        values = values[:, 0::2] | values[:, 1::2] << 4
    elif not has_fp8:
        values = values.view(torch.uint8)
    return Linear(
        place(values.clone(memory_format=torch.contiguous_format)),
        None,
        weights.inputs,
        len(values),
        input_scales=None if weights.input_scales is None else place(weights.input_scales),
        hadamard=weights.hadamard,
        bits=weights.bits,
        group_size=weights.group_size,
        group_scales=place(weights.scales.clone(memory_format=torch.contiguous_format)),
        # A zero point has at most eight significant bits, so bfloat16 holds it exactly.
        zero_points=None if zero_points is None else place(zero_points.bfloat16().contiguous()),
        input_order=None if order is None else place(_column_of_each_input(order, weights.inputs)),
    )


def dequantized_rows(layer: Linear, index: Tensor | slice, dtype: torch.dtype) -> Tensor:
    """Returns some rows' weights as [..., inputs]."""
    assert layer.group_scales is not None
    values = layer.weight[index]
    if layer.bits == 4:
        high = values // 16
        values = torch.stack([values - high * 16, high], -1).flatten(-2)
    groups = values.reshape(*values.shape[:-1], -1, layer.group_size)
    if layer.zero_points is not None:
        groups = groups.float() - layer.zero_points[index][..., None].float()
    elif groups.dtype == torch.uint8:
        groups = _decode_e4m3(groups.int())
    columns = (groups.float() * layer.group_scales[index][..., None]).flatten(-2)
    columns = hadamard(columns) if layer.hadamard else columns
    columns = (columns if layer.input_scales is None else columns * layer.input_scales).to(dtype)
    if layer.input_order is None:
        return columns[..., : layer.inputs]
    return F.pad(columns, (0, 1)).index_select(-1, layer.input_order)


def _column_of_each_input(input_order: Tensor, inputs: int) -> Tensor:
    """Inverts the order. An input without a column gets the index after the last column."""
    columns = torch.full((inputs,), len(input_order), dtype=torch.int32)
    is_used = input_order >= 0
    columns[input_order[is_used]] = is_used.nonzero().flatten().int()
    return columns


def _decode_e4m3(codes: Tensor) -> Tensor:
    """Decodes finite FP8 values: a sign bit, four bits of exponent and three of mantissa."""
    sign, exponent, mantissa = codes // 128, codes // 8 % 16, codes % 8
    significand = mantissa + 8 * exponent.clamp(max=1)
    return (1 - 2 * sign) * significand * 2.0 ** (exponent.clamp(min=1) - 10).float()
