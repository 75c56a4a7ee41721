"""Norms, activations, and a whole layer for a single row."""

import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.backend import Activation, Linear, Norm

ACTIVATED_AT_ONCE = 1024
# Narrow tiles give every multiprocessor several programs, and so enough loads in flight.
MATVEC_TILE = {"ROWS": 4, "SPAN": 1024}


def normalise(x: Tensor, norm: Norm) -> Tensor:
    out, width = x.new_empty(x.shape), len(norm.weight)
    span = triton.next_power_of_2(width)
    warps = 8 if span > 2048 else 4
    _normalise[(x.numel() // width,)](x, *norm, out, width, span, num_warps=warps)
    return out


def activate(x: Tensor, activation: Activation) -> Tensor:
    width = x.shape[1] // (2 if activation == "gated_silu" else 1)
    out = x.new_empty(len(x), width)
    _activate[(len(x), triton.cdiv(width, ACTIVATED_AT_ONCE))](
        x, out, width, activation, ACTIVATED_AT_ONCE
    )
    return out


def matvec(
    x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None, gated: bool = False
) -> Tensor:
    """RMSNorm, product, gate and residual in one pass over the weights."""
    outputs = layer.outputs // (2 if gated else 1)
    out, scales, eps = x.new_empty(1, outputs), norm and norm.weight, norm.eps if norm else 0.0
    fields = x, scales, eps, layer.weight, layer.bias, residual, out, layer.inputs, outputs, gated
    _matvec[(triton.cdiv(outputs, MATVEC_TILE["ROWS"]),)](*fields, **MATVEC_TILE)
    return out


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    columns = tl.arange(0, SPAN)
    real, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + places, real, 0).to(tl.float32)
    if bias is not None:
        values = tl.where(real, values - tl.sum(values) / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + columns, real).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, real).to(tl.float32)
    tl.store(out + places, values, real)


@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    real, own = columns < WIDTH, x + row * WIDTH * (2 if KIND == "gated_silu" else 1) + columns
    values = tl.load(own, real, 0).to(tl.float32)
    if KIND == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif KIND == "quick_gelu":
        values *= tl.sigmoid(1.702 * values)
    else:
        values *= tl.sigmoid(values) * tl.load(own + WIDTH, real, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, real)


@triton.jit
def _matvec(
    x: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real, own = rows < OUTPUTS, weight + rows.to(tl.int64)[:, None] * INPUTS
    sums, second_sums = tl.zeros([ROWS, SPAN], tl.float32), tl.zeros([ROWS, SPAN], tl.float32)
    squares = tl.zeros([1, SPAN], tl.float32)
    for first in range(0, INPUTS, SPAN):
        columns = first + tl.arange(0, SPAN)[None, :]
        values = tl.load(x + columns, columns < INPUTS, 0).to(tl.float32)
        if scales is not None:
            squares += values * values
            values *= tl.load(scales + columns, columns < INPUTS, 0).to(tl.float32)
        inside = real[:, None] & (columns < INPUTS)
        sums += values * tl.load(own + columns, inside, 0).to(tl.float32)
        if GATED:
            second_sums += values * tl.load(own + OUTPUTS * INPUTS + columns, inside, 0).to(
                tl.float32
            )
    result, second = tl.sum(sums, 1), tl.sum(second_sums, 1)
    if scales is not None:
        shrink = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
        result, second = result * shrink, second * shrink
    if bias is not None:
        result += tl.load(bias + rows, real).to(tl.float32)
        if GATED:
            second += tl.load(bias + OUTPUTS + rows, real).to(tl.float32)
    if GATED:
        result *= tl.sigmoid(result) * second
    if residual is not None:
        result += tl.load(residual + rows, real).to(tl.float32)
    tl.store(out + rows, result, real)
