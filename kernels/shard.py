"""One rank's place among the ranks that split a tower between them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup


class Cut(NamedTuple):
    """A stretch of a dimension of size `whole`. What lies beyond that size is zeros."""

    start: int
    length: int
    whole: int


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1
    group: ProcessGroup | None = None
    reduce_dtype: torch.dtype | None = None  # None: the activations' own

    def of_width(self, width: int) -> Cut:
        length = math.ceil(width / self.count)
        return Cut(self.index * length, length, width)

    def of_heads(self, heads: int, head_dim: int) -> Cut:
        """Where ranks outnumber heads, neighbouring ranks hold copies of one."""
        first, own = self.index * heads // self.count, math.ceil(heads / self.count)
        return Cut(first * head_dim, own * head_dim, heads * head_dim)
