"""The matrix products that cuBLAS cannot do: with quantized weights, and grouped by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.cuda.dot import dot
from vlm_server.kernels.cuda.tiles import find_tile, max_tiles
from vlm_server.kernels.cuda.weights import MatrixArguments, inputs_for, load_weights
from vlm_server.kernels.layers import Linear

# A product with few tiles is also split along its inputs, into up to this many programs.
TARGET_PROGRAMS, MIN_SPLIT_COLUMNS = 512, 512
SUM_BLOCK = 512


class Groups(NamedTuple):
    """A step's (row, chosen expert) pairs, grouped by expert. The tensors are int32."""

    pairs: Tensor  # [rows * top_k]: indices of the form row * top_k + choice
    starts: Tensor  # [experts + 1]: where each expert's pairs start


class Tile(NamedTuple):
    rows: int
    outputs: int
    columns: int

    @classmethod
    def of(cls, num_rows: int, max_rows: int, x: Tensor) -> "Tile":
        """Chooses a tile. Few rows are memory-bound, so they get fewer outputs and more columns."""
        rows = min(max(triton.next_power_of_2(num_rows), 16), max_rows)
        outputs, row_bytes = (64, 256) if rows <= 32 else (128, 128)
        return cls(rows, outputs, row_bytes // x.element_size())

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 8 if self.outputs > 64 else 4, "num_stages": 3}


def matmul(x: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
    """Returns residual + x @ weights.T + bias."""
    x, matrix, tile = inputs_for(x, layer), MatrixArguments.of(layer), Tile.of(len(x), 128, x)
    row_tiles, output_tiles = (
        triton.cdiv(len(x), tile.rows),
        triton.cdiv(layer.outputs, tile.outputs),
    )
    splits = min(TARGET_PROGRAMS // (row_tiles * output_tiles), matrix.columns // MIN_SPLIT_COLUMNS)
    if is_split := splits > 1 and tile.rows < 128:
        out = x.new_empty(len(x), splits, layer.outputs, dtype=torch.float32)
    else:
        out, splits = x.new_empty(len(x), layer.outputs), 1
    added = (None, None) if is_split else (layer.bias, residual)
    sizes = len(x), x.shape[1], layer.outputs, layer.outputs, 1, 1
    _matmul[(row_tiles, output_tiles, splits)](
        x, out, *added, None, None, *sizes, *matrix, *tile, **tile.options
    )
    return sum_parts(out, None, layer.bias, residual, x.dtype) if is_split else out


def grouped_matmul(x: Tensor, layer: Linear, groups: Groups, parts: int = 1) -> Tensor:
    """Multiplies each pair's row by its expert's matrix, and returns [pairs, outputs].

    `x` has a row for each token, or one for each pair. The layer has `parts` stacks of all experts'
    matrices, such as their gates and then their up projections. An unused expert is not read.
    """
    num_pairs, num_experts = len(groups.pairs), len(groups.starts) - 1
    x, outputs = inputs_for(x, layer), layer.outputs // num_experts
    tile = Tile.of(triton.cdiv(num_pairs, num_experts), 64, x)
    row_tiles = max_tiles(num_pairs, num_experts, num_pairs, tile.rows)
    out = x.new_empty(num_pairs, outputs)
    sizes = num_pairs, x.shape[1], outputs, outputs // parts, num_experts, num_pairs // len(x)
    _matmul[(row_tiles, triton.cdiv(outputs, tile.outputs), 1)](
        x, out, None, None, *groups, *sizes, *MatrixArguments.of(layer), *tile, **tile.options
    )
    return out


def sum_parts(
    parts: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Sums [rows, parts, width] over its parts, in a fixed order. `weights` is [rows, parts]."""
    num_rows, count, width = parts.shape
    out = parts.new_empty(num_rows, width, dtype=dtype)
    _sum_parts[(num_rows, triton.cdiv(width, SUM_BLOCK))](
        parts, weights, bias, residual, out, count, width, SUM_BLOCK
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    num_rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PART_OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    values: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    COLUMNS: tl.constexpr,
    PER_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    if pairs is None:
        expert, rows = 0, tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        is_real = rows < num_rows
    else:
        RUNS: tl.constexpr = triton.next_power_of_2(EXPERTS)
        expert, begin, end = find_tile(starts, EXPERTS, tl.program_id(0), RUNS, BLOCK_M)
        if begin >= end:
            return
        is_real = begin + tl.arange(0, BLOCK_M) < end
        rows = tl.load(pairs + begin + tl.arange(0, BLOCK_M), is_real, 0)
    sources = x + (rows // PAIRS_PER_ROW).to(tl.int64)[None, :] * INPUTS
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    existing = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)
    stored = (existing // PART_OUTPUTS * EXPERTS + expert) * PART_OUTPUTS + existing % PART_OUTPUTS

    split, num_splits = tl.program_id(2), tl.num_programs(2)
    STEPS: tl.constexpr = (COLUMNS + BLOCK_K - 1) // BLOCK_K
    # The weights are the left operand, which tensor cores can take from registers.
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(STEPS * split // num_splits, STEPS * (split + 1) // num_splits):
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        inputs = tl.load(sources + columns, is_real[None, :] & (columns < INPUTS), 0)
        weights = load_weights(
            values,
            scales,
            zero_points,
            COLUMNS,
            PER_ELEMENT,
            GROUP,
            stored,
            step * BLOCK_K,
            BLOCK_K,
        )
        acc = dot(weights.to(inputs.dtype), inputs, acc)

    offsets = (rows.to(tl.int64) * num_splits + split)[None, :] * OUTPUTS + outputs[:, None]
    mask = is_real[None, :] & (outputs < OUTPUTS)[:, None]
    if bias is not None:
        acc += tl.load(bias + existing).to(tl.float32)[:, None]
    if residual is not None:
        acc += tl.load(residual + offsets, mask, 0).to(tl.float32)
    tl.store(out + offsets, acc, mask)


@triton.jit
def _sum_parts(
    parts: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(COUNT):
        values = tl.load(parts + (row * COUNT + part) * WIDTH + columns, mask, 0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + row * COUNT + part)
        total += values
    if bias is not None:
        total += tl.load(bias + columns, mask, 0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, mask, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, mask)
