"""What both kinds of attention do with each tile of keys."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet stays a number


@triton.jit
def weigh(scores: tl.tensor, visible: tl.tensor, best: tl.tensor, total: tl.tensor) -> tl.tensor:
    """From scores in base 2: their odds, the earlier sums' factor, and the new best and total."""
    scores = tl.where(visible, scores, float("-inf"))
    new_best = tl.maximum(best, tl.max(scores, 1))
    odds, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
    return odds, fade[:, None], new_best, total * fade + tl.sum(odds, 1)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """float32 stays exact; the default would round it to 10 bits."""
    return tl.dot(left, right, sums, "ieee" if left.dtype == tl.float32 else None)
