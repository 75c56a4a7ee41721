"""Triton kernels for norms, activations, and a fused linear layer for a single row."""

import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.cuda.weights import MatrixArguments, load_weights
from vlm_server.kernels.layers import Activation, Linear, Norm

ACTIVATION_BLOCK = 1024
# Narrow tiles give every multiprocessor several programs, and so enough loads in flight.
MATVEC_ROWS, MATVEC_BLOCK = 4, 1024


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """Returns (residual + norm(x)) * scale."""
    out, width = x.new_empty(x.shape), len(norm.weight)
    block = triton.next_power_of_2(width)
    warps = 8 if block > 2048 else 4
    _normalize[(x.numel() // width,)](
        x, *norm, residual, float(scale), out, width, block, num_warps=warps
    )
    return out


def activate(x: Tensor, activation: Activation) -> Tensor:
    is_gated = activation.startswith("gated")
    width = x.shape[1] // (2 if is_gated else 1)
    out = x.new_empty(len(x), width)
    _activate[(len(x), triton.cdiv(width, ACTIVATION_BLOCK))](
        x, out, width, activation, is_gated, ACTIVATION_BLOCK
    )
    return out


def matvec(
    x: Tensor,
    layer: Linear,
    norm: Norm | None,
    residual: Tensor | None,
    gate: Activation | None = None,
) -> Tensor:
    """Applies the RMSNorm, the matrix, the gate and the residual in one pass over the weights."""
    outputs = layer.outputs // (2 if gate else 1)
    out, norm_weight, eps = x.new_empty(1, outputs), norm and norm.weight, norm.eps if norm else 0.0
    tensors = x, norm_weight, eps, layer.bias, residual, out
    rows = MATVEC_ROWS // (2 if gate else 1)  # a gated output takes two rows of weights
    _matvec[(triton.cdiv(outputs, rows),)](
        *tensors, x.shape[1], outputs, gate, *MatrixArguments.of(layer), rows, MATVEC_BLOCK
    )
    return out


@triton.jit
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + offsets, mask, 0).to(tl.float32)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values) / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + columns, mask).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0).to(tl.float32)
    tl.store(out + offsets, values * scale, mask)


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, source = columns < WIDTH, x + row * WIDTH * (2 if GATED else 1) + columns
    values = _activation(tl.load(source, mask, 0).to(tl.float32), ACTIVATION)
    if GATED:
        values *= tl.load(source + WIDTH, mask, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, mask)


@triton.jit
def _activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Applies an activation function. For a gated one, `x` is the gate."""
    if ACTIVATION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "quick_gelu":
        factor = tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gated_silu":
        factor = tl.sigmoid(x)
    else:  # GELU's tanh approximation, in which (1 + tanh(u)) / 2 is sigmoid(2u)
        factor = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x * factor


@triton.jit
def _matvec(
    x: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    matrix: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    COLUMNS: tl.constexpr,
    PER_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    mask, existing = rows < OUTPUTS, rows.to(tl.int64)
    if OUTPUTS % ROWS:
        existing = tl.minimum(existing, OUTPUTS - 1)
    sums, up_sums = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    squares = tl.zeros([1, BLOCK], tl.float32)
    for first in range(0, INPUTS, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + columns, columns < INPUTS, 0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + columns, columns < INPUTS, 0).to(tl.float32)
        sums += values * load_weights(
            matrix, scales, zero_points, COLUMNS, PER_ELEMENT, GROUP, existing, first, BLOCK
        ).to(tl.float32)
        if GATE is not None:
            up_rows = existing + OUTPUTS
            up_sums += values * load_weights(
                matrix, scales, zero_points, COLUMNS, PER_ELEMENT, GROUP, up_rows, first, BLOCK
            ).to(tl.float32)
    result, up = tl.sum(sums, 1), tl.sum(up_sums, 1)
    if norm_weight is not None:
        inv_rms = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
        result, up = result * inv_rms, up * inv_rms
    if bias is not None:
        result += tl.load(bias + rows, mask).to(tl.float32)
        if GATE is not None:
            up += tl.load(bias + OUTPUTS + rows, mask).to(tl.float32)
    if GATE is not None:
        result = _activation(result, GATE) * up
    if residual is not None:
        result += tl.load(residual + rows, mask).to(tl.float32)
    tl.store(out + rows, result, mask)
