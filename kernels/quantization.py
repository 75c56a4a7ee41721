"""Quantises a layer's weights to int8."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.specs import CPU_INPUT_GROUP

# The C++ kernels in cpu/native/ assume the same two sizes.
GROUP_SIZE = CPU_INPUT_GROUP  # the number of input channels that share one scale
HADAMARD_SIZE = 32  # the channels that W8A8 mixes in one Hadamard transform, to spread outliers
ROWS_AT_ONCE = 256  # working in blocks avoids a float32 copy of a whole layer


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
