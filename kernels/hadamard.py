"""The Hadamard transform, which spreads an outlier over its neighbours before quantization."""

from functools import cache

import torch
from torch import Tensor

HADAMARD_SIZE = 32  # the channels that one transform mixes, as in cpu/native/hadamard.h


def transform_weights(rows: Tensor) -> Tensor:
    """Returns float32 rows that give the same products with `hadamard(inputs)`."""
    return hadamard(rows).div_(HADAMARD_SIZE)


def hadamard(rows: Tensor) -> Tensor:
    """Applies the unnormalised transform to float32 rows. It undoes `transform_weights`."""
    return (rows.reshape(-1, HADAMARD_SIZE) @ _signs(HADAMARD_SIZE)).view(rows.shape)


@cache
def _signs(size: int) -> Tensor:
    two = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return torch.kron(two, _signs(size // 2)) if size > 2 else two
