"""One rank's place among the ranks that split a tower between them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup


class TensorSlice(NamedTuple):
    """A stretch of a dimension of size `full_size`. What lies beyond that size is zeros."""

    start: int
    length: int
    full_size: int


@dataclass(frozen=True)
class Shard:
    tp_rank: int = 0
    tp_size: int = 1
    group: ProcessGroup | None = None
    reduce_dtype: torch.dtype | None = None  # None: the activations' own

    def split(self, width: int) -> TensorSlice:
        length = math.ceil(width / self.tp_size)
        return TensorSlice(self.tp_rank * length, length, width)

    def split_heads(self, heads: int, head_dim: int) -> TensorSlice:
        """Where ranks outnumber heads, neighbouring ranks hold copies of one."""
        first, own = self.tp_rank * heads // self.tp_size, math.ceil(heads / self.tp_size)
        return TensorSlice(first * head_dim, own * head_dim, heads * head_dim)
