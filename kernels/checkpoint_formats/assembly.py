"""Slices and stacks modules' matrices, float or quantized, into a record for a back end."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_server.kernels.checkpoint_formats.config import GROUP_UNIT
from vlm_server.kernels.checkpoint_formats.stored import StoredMatrix
from vlm_server.kernels.layers import FloatWeights, QuantizedWeights, Weights
from vlm_server.kernels.specs import GROUP_BYTES

Matrix = Tensor | StoredMatrix  # [outputs, inputs]


def padded_slice(x: Tensor, dim: int, kept: slice, length: int) -> Tensor:
    """Returns a slice of one dimension, followed by zeros up to `length`."""
    piece = x.movedim(dim, 0)[kept]
    if missing := length - len(piece):
        piece = torch.cat([piece, piece.new_zeros(missing, *piece.shape[1:])])
    return piece.movedim(0, dim)


def rows(matrix: Matrix, kept: slice, length: int) -> Matrix:
    """Returns some outputs, followed by outputs with weights of zero up to `length`."""
    if isinstance(matrix, Tensor):
        return padded_slice(matrix, 0, kept, length)
    zeros = matrix.zero_points
    return matrix._replace(
        values=padded_slice(matrix.values, 0, kept, length),
        scales=padded_slice(matrix.scales, 0, kept, length),
        zero_points=None if zeros is None else padded_slice(zeros, 0, kept, length),
    )


def columns(matrix: Matrix, kept: slice, length: int) -> Matrix:
    """Returns some inputs, followed by inputs with weights of zero up to `length`."""
    if isinstance(matrix, Tensor):
        return padded_slice(matrix, 1, kept, length)
    values, groups = padded_slice(matrix.values, 1, kept, length), matrix.groups[kept]
    if missing := length - len(groups):  # the added inputs join the last one's group
        last = int(groups[-1]) if len(groups) else 0
        if matrix.zero_points is not None:
            values[:, len(groups) :] = matrix.zero_points[:, last, None]
        groups = torch.cat([groups, groups.new_full((missing,), last)])
    return matrix._replace(values=values, groups=groups)


def stack(named: Sequence[tuple[str, Matrix]], bias: Tensor | None = None) -> Weights:
    """Joins the outputs of matrices that have the same inputs. The names are for errors."""
    (first_name, first), matrices = named[0], [matrix for _, matrix in named]
    for name, matrix in named:
        if _storage(matrix) != _storage(first):
            raise ValueError(
                f"{first_name} is stored as {_storage(first)} and {name} as {_storage(matrix)}, "
                "but they run as one matrix: use a checkpoint that stores them alike"
            )
        if matrix.shape[1] != first.shape[1]:
            sizes = f"{first.shape[1]} inputs, but {name} has {matrix.shape[1]}"
            raise ValueError(f"{first_name} has {sizes}")
    if floats := [matrix for matrix in matrices if isinstance(matrix, Tensor)]:
        return FloatWeights(_joined(floats), bias)
    return _stack_quantized([(n, m) for n, m in named if isinstance(m, StoredMatrix)], bias)


def _storage(matrix: Matrix) -> str:
    if isinstance(matrix, Tensor):
        return "floats"
    return "FP8" if matrix.zero_points is None else f"int{matrix.bits}"


def _stack_quantized(
    named: Sequence[tuple[str, StoredMatrix]], bias: Tensor | None
) -> QuantizedWeights:
    matrices = [matrix for _, matrix in named]
    bits, inputs = matrices[0].bits, matrices[0].shape[1]
    order, group_size = _arrange(_common_groups(named), bits)
    first_inputs = order[::group_size]  # no group starts with padding
    values = _joined([matrix.values for matrix in matrices])
    is_in_order = torch.equal(order[:inputs], torch.arange(inputs))
    if is_in_order:
        values = padded_slice(values, 1, slice(None), len(order)).contiguous()
    else:
        values = values.index_select(1, order.clamp(min=0))
    scales = _joined([matrix.scales[:, matrix.groups[first_inputs]] for matrix in matrices])
    zeros = [
        m.zero_points[:, m.groups[first_inputs]] for m in matrices if m.zero_points is not None
    ]
    return QuantizedWeights(
        values if zeros else values.view(torch.float8_e4m3fn),
        bits,
        scales.contiguous(),
        _joined(zeros).float().contiguous() if zeros else None,
        inputs,
        bias,
        None if is_in_order else order.int(),
    )


def _common_groups(named: Sequence[tuple[str, StoredMatrix]]) -> Tensor:
    """Numbers the sets of inputs that share a group in every matrix. Returns each input's set."""
    first_name, first = named[0]
    common = first.groups
    for name, matrix in named:
        if not torch.equal(matrix.groups, first.groups):
            if (matrix.groups.diff() < 0).any() or (first.groups.diff() < 0).any():
                raise ValueError(
                    f"{first_name} and {name} order their inputs differently (act-order), but they "
                    "run as one matrix: use a checkpoint without desc_act, or with static groups"
                )
            common = common + matrix.groups  # both rise, so the sum changes wherever either does
    numbered: Tensor = common.unique(return_inverse=True)[1]
    return numbered


def _arrange(groups: Tensor, bits: int) -> tuple[Tensor, int]:
    """Lays inputs out in groups of one size. Returns each column's input or -1, and that size.

    A stored group becomes one or more such groups, of which the last may end in padding.
    """
    counts, by_group = groups.bincount(), groups.argsort(stable=True)
    lengths: list[int] = counts.tolist()
    whole = max(lengths) + -max(lengths) % GROUP_UNIT
    size = math.gcd(*lengths[:-1]) or whole
    if size % GROUP_UNIT or (groups.diff() < 0).any():

        def bytes_per_row(size: int) -> int:
            return sum(math.ceil(n / size) for n in lengths) * (size * bits // 8 + GROUP_BYTES)

        size = min(GROUP_UNIT, 2 * GROUP_UNIT, 4 * GROUP_UNIT, whole, key=bytes_per_row)
    padding = -counts % size
    order = torch.full((len(groups) + int(padding.sum()),), -1)
    padding_before = (padding.cumsum(0) - padding)[groups[by_group]]
    order[torch.arange(len(groups)) + padding_before] = by_group
    return order, size


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
