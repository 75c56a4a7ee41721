"""A mixture of experts: routes the rows, groups them by expert, and multiplies each group.

No shape depends on the routing, and the host never reads it, so a CUDA graph can hold it all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.cuda.layers import activate
from vlm_server.kernels.cuda.matmul import Groups, grouped_matmul, sum_parts
from vlm_server.kernels.layers import Experts

PAIRS_AT_ONCE = 1024


def experts(
    x: Tensor, scores: Tensor, layer: Experts, residual: Tensor | None, num_padding: Tensor
) -> Tensor:
    """Takes the rows after their norm, and the router's [rows, experts] scores.

    The last `num_padding` rows go to no expert, and their results are undefined.
    """
    num_rows, num_experts = scores.shape
    ids = x.new_empty(num_rows * layer.top_k, dtype=torch.int32)
    weights = x.new_empty(num_rows, layer.top_k, dtype=torch.float32)
    rule = num_experts, layer.top_k, layer.renormalize
    _route[(num_rows,)](scores, layer.expert_scales, num_padding, ids, weights, *rule, num_warps=1)
    groups = Groups(torch.empty_like(ids), ids.new_empty(num_experts + 1))
    _group[(num_experts,)](ids, *groups, len(ids), PAIRS_AT_ONCE)
    hidden = activate(grouped_matmul(x, layer.up, groups, parts=2), layer.activation)
    results = grouped_matmul(hidden, layer.down, groups).view(num_rows, layer.top_k, -1)
    return sum_parts(results, weights, None, residual, x.dtype)


@triton.jit
def _route(
    scores: tl.tensor,
    expert_scales: tl.tensor,
    num_padding: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Chooses one row's experts, even from scores of NaN. Padding gets the unused id EXPERTS."""
    row = tl.program_id(0).to(tl.int64)
    every = tl.arange(0, triton.next_power_of_2(EXPERTS))
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))
    loaded = tl.load(scores + row * EXPERTS + every, every < EXPERTS, float("-inf"))
    remaining = loaded.to(tl.float32)
    top = tl.max(remaining)
    total = tl.sum(tl.exp(remaining - top))
    chosen, probs = tl.zeros_like(choices), tl.zeros(choices.shape, tl.float32)
    for choice in range(TOP_K):
        best = tl.max(remaining)
        expert = tl.minimum(tl.min(tl.where(remaining == best, every, EXPERTS)), EXPERTS - 1)
        chosen = tl.where(choices == choice, expert, chosen)
        probs = tl.where(choices == choice, tl.exp(best - top), probs)
        remaining = tl.where(every == expert, float("-inf"), remaining)
    if RENORMALIZE:
        total = tl.sum(probs)
    if expert_scales is not None:
        probs *= tl.load(expert_scales + chosen)
    chosen = tl.where(row < tl.num_programs(0) - tl.load(num_padding), chosen, EXPERTS)
    tl.store(ids + row * TOP_K + choices, chosen, choices < TOP_K)
    tl.store(weights + row * TOP_K + choices, probs / total, choices < TOP_K)


@triton.jit(do_not_specialize=["num_pairs"])
def _group(
    ids: tl.tensor, pairs: tl.tensor, starts: tl.tensor, num_pairs: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Lists one expert's pairs, after those of the experts before it: a counting sort."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        chosen = tl.load(ids + first + lanes, first + lanes < num_pairs, expert)
        earlier += (chosen < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, num_pairs, BLOCK):
        matches = tl.load(ids + first + lanes, first + lanes < num_pairs, -1) == expert
        tl.store(pairs + end + tl.cumsum(matches.to(tl.int32), 0) - 1, first + lanes, matches)
        end += tl.sum(matches.to(tl.int32))
    tl.store(starts + expert + 1, end)
    if expert == 0:
        tl.store(starts, 0)
