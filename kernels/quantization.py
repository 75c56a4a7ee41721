"""Rounds a layer's weights to integers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 64  # inputs that are summed in one integer, as in cpu/native/groups.h
HADAMARD_SIZE = 32  # inputs that are mixed before both sides are rounded: see cpu/native/operands.h
ROWS_AT_ONCE = 256  # so that no float32 copy of a whole layer is made


def to_int8(
    weight: Tensor, group: int = GROUP_SIZE, prepare: Callable[[Tensor], Tensor] = lambda rows: rows
) -> tuple[Tensor, Tensor]:
    """[outputs, groups, group] integers, padded with zeros, and [outputs, groups] scales."""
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
