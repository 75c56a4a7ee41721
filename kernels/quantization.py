"""Rounds a layer's weights to bytes."""

from collections.abc import Callable

import torch
from torch import Tensor

ROWS_AT_ONCE = 256  # so that no float32 copy of a whole layer is made


def to_int8(
    weight: Tensor, prepare: Callable[[Tensor], Tensor] = lambda rows: rows
) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] integers, and each output's scale."""
    integers, scales = torch.empty_like(weight, dtype=torch.int8), torch.empty(len(weight))
    for first in range(0, len(weight), ROWS_AT_ONCE):
        some = slice(first, first + ROWS_AT_ONCE)
        rows = prepare(weight[some].float())
        scales[some] = rows.abs().amax(1).clamp(min=1e-30) / 127
        integers[some] = (rows / scales[some, None]).round_()
    return integers, scales
