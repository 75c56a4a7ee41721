"""Quantizes a layer's weights to int8 or int4."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.hadamard import transform_weights
from vlm_server.kernels.layers import FloatWeights, QuantizedWeights
from vlm_server.kernels.specs import CPU_INPUT_GROUP

# The C++ kernels in cpu/native/ assume this size.
GROUP_SIZE = CPU_INPUT_GROUP  # the number of input channels that share one scale
ROWS_AT_ONCE = 256  # working in blocks avoids a float32 copy of a whole layer
WEIGHTS_AT_ONCE = 1 << 18  # the many passes over so few weights stay in the processor's caches
UINT8_GROUP_SIZE = 128
INT4_MAX = 15
ZERO_POINT_STEPS = 16  # a four-bit zero point is a multiple of 1/16
# The search starts from each of these fractions of a group's range. A narrower range clips the
# extremes, and rounds the other weights more finely.
INT4_RANGES = 0.98, 0.91
BLOCK_ROWS = 64  # with fewer rows, a column could be small by chance
# A block's squares count as at least this fraction of their column's. A pruned column in one block
# would otherwise make outliers in all the others.
SMALLEST_BLOCK_RATIO = 1 / 64
SMALLEST_INPUT_SCALE = 2.0**-60

Rounded = tuple[Tensor, Tensor, Tensor]  # groups' values, scales and zero points


def to_int8(
    weight: Tensor, group: int = GROUP_SIZE, prepare: Callable[[Tensor], Tensor] = lambda rows: rows
) -> tuple[Tensor, Tensor]:
    """Quantizes symmetrically, with a scale for each group of inputs, after applying `prepare`.

    Returns [outputs, groups, group] integers, padded with zeros, and [outputs, groups] scales.
    """
    outputs, missing = len(weight), -weight.shape[1] % group
    groups = (weight.shape[1] + missing) // group
    integers = torch.empty(outputs, groups, group, dtype=torch.int8)
    scales = torch.empty(outputs, groups, dtype=torch.bfloat16)
    for first in range(0, outputs, ROWS_AT_ONCE):
        some = slice(first, first + ROWS_AT_ONCE)
        rows = prepare(F.pad(weight[some].float(), (0, missing))).view(-1, groups, group)
        scales[some] = rows.abs().amax(2).clamp(min=1e-30) / 127
        integers[some] = (rows / scales[some, :, None]).round_().clamp_(-127, 127)
    return integers, scales


def to_int4(weights: FloatWeights) -> QuantizedWeights:
    """Quantizes to four bits, with the scales and zero points that give the least squared error."""

    def round_groups(groups: Tensor) -> Rounded:
        columns = groups.T.contiguous()  # torch broadcasts and sums fastest this way round
        scale, zero_point = _search_int4(columns)
        return _round_int4(columns, scale, zero_point).byte().T, scale, zero_point

    return _quantize_groups(weights, 4, GROUP_SIZE, round_groups)


def to_uint8(weights: FloatWeights) -> QuantizedWeights:
    """Quantizes to eight bits, symmetrically around a zero point of 128."""

    def round_groups(groups: Tensor) -> Rounded:
        scale = (groups.abs().amax(1).clamp(min=1e-30) / 127).bfloat16().float()
        values = (groups / scale[:, None]).round_().clamp_(-127, 127).add_(128)
        return values.byte(), scale, torch.full_like(scale, 128)

    return _quantize_groups(weights, 8, UINT8_GROUP_SIZE, round_groups)


def _quantize_groups(
    weights: FloatWeights, bits: int, group_size: int, round_groups: Callable[[Tensor], Rounded]
) -> QuantizedWeights:
    """Scales all columns to the same size, transforms them, and rounds [groups, group_size]."""
    outputs, inputs = weights.matrix.shape
    missing = -inputs % group_size
    values = torch.empty(outputs, inputs + missing, dtype=torch.uint8)
    scales, zero_points = torch.empty(2, outputs, (inputs + missing) // group_size)
    count = max(1, WEIGHTS_AT_ONCE // inputs)
    input_scales = _column_sizes(weights.matrix)
    for first in range(0, outputs, count):
        some = slice(first, first + count)
        rows = transform_weights(F.pad(weights.matrix[some] / input_scales, (0, missing)))
        rounded = round_groups(rows.reshape(-1, group_size))
        values[some], scales[some], zero_points[some] = (x.reshape(len(rows), -1) for x in rounded)
    rest = inputs, weights.bias, None, F.pad(input_scales, (0, missing), value=1)
    return QuantizedWeights(values, bits, scales, zero_points, *rest, hadamard=True)


def _column_sizes(matrix: Tensor) -> Tensor:
    """Returns the sizes to divide the columns by. Their median is about 1.

    Models give their large inputs small weights, and rounding must not swamp those. In stacked
    layers, perhaps only one does, such as the value projection. So a column's size is a harmonic
    mean over blocks of rows, which leans to the smallest.
    """
    sizes = torch.ones(matrix.shape[1])
    # The second pass corrects the rows that one column dominated in the first.
    for is_last in False, True:
        blocks = torch.stack([_mean_squares(rows / sizes) for rows in matrix.split(BLOCK_ROWS)])
        squares = blocks.mean(0)
        if not squares.any():
            break
        whole = blocks[: len(matrix) // BLOCK_ROWS]
        if is_last and len(whole := whole[whole.any(1)]):
            ratios = (whole / squares).nan_to_num(1).clamp(min=SMALLEST_BLOCK_RATIO)
            squares = squares / ratios.reciprocal().mean(0)
        sizes *= (squares / squares[squares > 0].median()).sqrt()
        sizes.clamp_(min=SMALLEST_INPUT_SCALE)
    return sizes


def _mean_squares(rows: Tensor) -> Tensor:
    """Returns each column's mean square, after normalising the rows in place to count equally."""
    rows /= rows.abs().mean(1, keepdim=True)
    return rows.square_().nan_to_num_(0, 0).mean(0)


def _search_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a scale and a zero point for each column of `groups`."""
    # The range includes zero, so that the zero point is one of the values that can be stored.
    lowest, highest = groups.amin(0).clamp(max=0), groups.amax(0).clamp(min=0)
    span = (highest - lowest).clamp(min=1e-30)
    unit = groups / span  # its squares neither overflow nor underflow
    mean = unit.mean(0)

    def refit(scale: Tensor, zero_point: Tensor) -> Tensor:
        """Rounds, and fits a line from values to weights. Returns [gain, scale, zero point].

        The gain is the part of the weights' variance that the line explains.
        """
        values = _round_int4(unit, scale, zero_point)
        mean_value = values.mean(0)
        covariance = (values * unit).mean(0) - mean_value * mean
        slope = covariance / (values.square_().mean(0) - mean_value.square())
        has_slope = slope.isfinite() & (slope > 0)  # not so if all values are equal
        slope = slope.where(has_slope, scale)
        return torch.stack([has_slope * slope * covariance, slope, mean_value - mean / slope])

    centre = (highest + lowest) / 2 / span
    starts = [torch.full_like(mean, fraction / INT4_MAX) for fraction in INT4_RANGES]
    best, *others = (refit(scale, INT4_MAX / 2 - centre / scale) for scale in starts)
    for other in others:
        best = other.where(other[0] > best[0], best)
    zero_point = (best[2] * ZERO_POINT_STEPS).round().clamp(0, INT4_MAX * ZERO_POINT_STEPS)
    zero_point /= ZERO_POINT_STEPS
    # The scale is fitted once more, to the zero point that is really stored.
    offsets = _round_int4(unit, best[1], zero_point).sub_(zero_point)
    scale = (offsets * unit).sum(0) / offsets.square_().sum(0)
    return (scale.where(scale > 0, best[1]) * span).bfloat16().float(), zero_point


def _round_int4(groups: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return torch.addcmul(zero_point, groups, 1 / scale).round_().clamp_(0, INT4_MAX)
