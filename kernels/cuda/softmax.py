"""The online softmax that both attention kernels use."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet does not give NaN


@triton.jit
def online_softmax(
    scores: tl.tensor, visible: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tensor:
    """Adds a tile of base-2 scores to a running softmax.

    Returns the tile's unnormalised probabilities, the factor that rescales the accumulator, and the
    new maximum and sum of each row.
    """
    scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    return probs, rescale[:, None], new_max, row_sum * rescale + tl.sum(probs, 1)
