"""The inputs of a decoder's forward pass."""

from typing import NamedTuple

from torch import Tensor

from vlm_server.kernels.backend import PagedBatch


class Batch(NamedTuple):
    """The new tokens of some sequences, one row for each token."""

    token_ids: Tensor  # [rows, 1], within this rank's part of the vocabulary
    token_mask: Tensor  # [rows, 1]: 1, or 0 where the embedding is given or another rank has it
    positions: Tensor  # [rows, 3]
    paged: tuple[PagedBatch, ...]  # one for each cache group
