"""Finds a row's entries in `StateBatch.saves`, for Gated DeltaNet's kernels."""

import triton
import triton.language as tl


@triton.jit
def saves_before(
    saves: tl.tensor, num_saves: tl.tensor, row: tl.tensor, SAVES: tl.constexpr
) -> tl.tensor:
    """Counts the saves of earlier rows, which is the index of the first one from `row` on."""
    every = tl.arange(0, SAVES)
    rows = tl.load(saves + 2 * every, every < num_saves, 0)
    is_used = tl.load(saves + 2 * every + 1, every < num_saves, 0) != 0
    return tl.sum((is_used & (rows < row)).to(tl.int32))
