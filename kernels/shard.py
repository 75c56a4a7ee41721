"""One rank's part of a model under tensor parallelism."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup


class TensorSlice(NamedTuple):
    """A range within a dimension of size `full_size`. Any part beyond that size reads as zeros."""

    start: int
    length: int
    full_size: int


@dataclass(frozen=True)
class Shard:
    """A rank's position in its tensor-parallel group."""

    tp_rank: int = 0
    tp_size: int = 1
    group: ProcessGroup | None = None
    reduce_dtype: torch.dtype | None = None  # the dtype of all-reduces; None keeps the input's

    def split(self, size: int) -> TensorSlice:
        """Gives this rank's slice of a dimension. All ranks get the same length."""
        length = math.ceil(size / self.tp_size)
        return TensorSlice(self.tp_rank * length, length, size)

    def split_heads(self, num_heads: int, head_dim: int) -> TensorSlice:
        """Gives the slice of a projection that holds this rank's heads.

        If there are more ranks than heads, neighbouring ranks hold copies of the same head.
        """
        first, count = self.tp_rank * num_heads // self.tp_size, math.ceil(num_heads / self.tp_size)
        return TensorSlice(first * head_dim, count * head_dim, num_heads * head_dim)
