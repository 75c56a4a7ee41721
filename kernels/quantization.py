"""Quantises a layer's weights to int8 or int4."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.layers import FloatWeights, QuantizedWeights
from vlm_server.kernels.specs import CPU_INPUT_GROUP

# The C++ kernels in cpu/native/ assume the same two sizes.
GROUP_SIZE = CPU_INPUT_GROUP  # the number of input channels that share one scale
HADAMARD_SIZE = 32  # the channels that W8A8 mixes in one Hadamard transform, to spread outliers
ROWS_AT_ONCE = 256  # working in blocks avoids a float32 copy of a whole layer
INT4_WEIGHTS_AT_ONCE = 1 << 18  # the search's many passes over them stay in the L2 cache
INT4_MAX = 15
ZERO_POINT_STEPS = 16  # a four-bit zero point is a multiple of 1/16
# The search starts from each of these fractions of a group's range. A narrower range clips the
# extremes, and rounds the other weights more finely.
INT4_RANGES = 0.98, 0.91
SMALLEST_INPUT_SCALE = 2.0**-60


def to_int8(
    weight: Tensor, group: int = GROUP_SIZE, prepare: Callable[[Tensor], Tensor] = lambda rows: rows
) -> tuple[Tensor, Tensor]:
    """Quantises symmetrically, with a scale for each group of inputs, after applying `prepare`.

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
    """Quantises to four bits, after scaling all columns to the same size.

    Each group's scale and zero point are searched for the least squared error.
    """
    outputs, inputs = weights.matrix.shape
    missing = -inputs % GROUP_SIZE
    values = torch.empty(outputs, inputs + missing, dtype=torch.uint8)
    scales, zero_points = torch.empty(2, outputs, (inputs + missing) // GROUP_SIZE)
    count = max(1, INT4_WEIGHTS_AT_ONCE // inputs)
    input_scales = _column_sizes(weights.matrix.split(count))
    for first in range(0, outputs, count):
        some = slice(first, first + count)
        rows = F.pad(weights.matrix[some] / input_scales, (0, missing))
        # [GROUP_SIZE, groups]: torch sums fastest over the first dimension.
        groups = rows.reshape(-1, GROUP_SIZE).T.contiguous()
        scale, zero_point = _search_int4(groups)
        values[some] = _round_int4(groups, scale, zero_point).byte().T.reshape(rows.shape)
        scales[some], zero_points[some] = scale.view(len(rows), -1), zero_point.view(len(rows), -1)
    input_scales = F.pad(input_scales, (0, missing), value=1)
    return QuantizedWeights(
        values, 4, scales, zero_points, inputs, weights.bias, None, input_scales
    )


def _column_sizes(blocks: Sequence[Tensor]) -> Tensor:
    """Returns each column's root mean square over all blocks of rows, relative to the median.

    Models give their large inputs small weights, and rounding must not swamp those. Rows are
    normalised to count equally. A second pass corrects the rows that one column had dominated.
    """
    sizes = torch.ones(blocks[0].shape[1])
    for _ in range(2):
        squares = torch.zeros_like(sizes)
        for block in blocks:
            rows = block / sizes
            rows /= rows.abs().mean(1, keepdim=True)
            squares += rows.square_().nan_to_num_(0, 0).sum(0)
        if not squares.any():
            break
        sizes = (sizes * (squares / squares[squares > 0].median()).sqrt()).clamp(
            SMALLEST_INPUT_SCALE
        )
    return sizes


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
