"""Samples each row's token, as kernels/reference/sampling.py defines. A program takes one row.

The reference passes over the whole vocabulary 60 times to find the top-k and top-p thresholds.
Here, lane i first finds the best score among the tokens i, i + LANES, and so on. A threshold
computed from these lane maxima is no higher than the true one. So only the few tokens above it are
kept, and the exact threshold is searched among them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.backend import MAX_TOP_LOGPROBS, NO_TOKEN
from vlm_server.kernels.batches import SamplingTensors

MAX_LANES = 4096
KEPT_BLOCK = tl.constexpr(1024)
COLUMNS = tl.constexpr(1 + MAX_TOP_LOGPROBS)
NONE = tl.constexpr(NO_TOKEN)


def sample(logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    ids = logits.new_empty(rows, 1 + MAX_TOP_LOGPROBS, dtype=torch.int32)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    kept = logprobs.new_empty(rows, vocab), ids.new_empty(rows, vocab)
    sizes = sampling.controls.shape[1], vocab, min(MAX_LANES, triton.next_power_of_2(vocab))
    _sample[(rows,)](logits, *sampling[:3], *kept, ids, logprobs, *sizes, num_warps=16)
    return ids, logprobs


@triton.jit
def _sample(
    logits: tl.tensor,
    controls: tl.tensor,
    bias: tl.tensor,
    seen: tl.tensor,
    kept_probs: tl.tensor,
    kept_ids: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    CONTROLS: tl.constexpr,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offset, controls = row * VOCAB, controls + row * CONTROLS  # in the order of `SamplingControls`
    penalty, has_penalties = tl.load(controls + 5), tl.load(controls + 6) != 0
    inputs = (logits + offset, bias + offset, seen + offset, penalty, has_penalties)

    tops, top_ids = tl.full([LANES], float("-inf"), tl.float32), tl.zeros([LANES], tl.int32)
    for first in range(0, VOCAB, LANES):
        tokens = first + tl.arange(0, LANES)
        scores = _scores(inputs, tokens, VOCAB)
        scores = tl.where(scores == scores, scores, float("inf"))
        tops, top_ids = tl.maximum(tops, scores), tl.where(scores > tops, tokens, top_ids)
    best = tl.max(tops)

    chosen = tl.min(tl.where(tops == best, top_ids, VOCAB))
    if tl.abs(best) == float("inf"):
        chosen = NONE
    elif tl.load(controls + 8) >= 0:
        chosen = tl.load(controls + 8).to(tl.int32)
    elif tl.load(controls) > 0:
        chosen = _sample_token(
            inputs, controls, tops, kept_probs + offset, kept_ids + offset, VOCAB, LANES
        )
    tl.store(ids + row * COLUMNS, chosen)
    num_logprobs = tl.load(controls + 7).to(tl.int32)
    if (num_logprobs > 0) & (chosen != NONE):
        results = ids + row * COLUMNS, logprobs + row * COLUMNS
        _store_logprobs(logits + offset, chosen, num_logprobs, *results, VOCAB, LANES)


@triton.jit
def _scores(inputs: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    logits, bias, seen, penalty, has_penalties = inputs
    scores = _logits(logits, tokens, VOCAB)
    if has_penalties:
        penalized = tl.where(scores > 0, scores / penalty, scores * penalty)
        scores = tl.where(tl.load(seen + tokens, tokens < VOCAB, 0) != 0, penalized, scores)
        scores += tl.load(bias + tokens, tokens < VOCAB, 0)
    return scores


@triton.jit
def _logits(logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    mask = tokens < VOCAB
    return tl.where(mask, tl.load(logits + tokens, mask, 0).to(tl.float32), float("-inf"))


@triton.jit
def _sample_token(
    inputs: tl.tensor,
    controls: tl.tensor,
    tops: tl.tensor,
    kept_probs: tl.tensor,
    kept_ids: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    temperature, top_k, top_p = tl.load(controls), tl.load(controls + 1), tl.load(controls + 2)
    min_p, noise, best = tl.load(controls + 3), tl.load(controls + 4), tl.max(tops)
    top_probs, threshold, mass = tl.exp((tops - best) / temperature), 0.0, 0.0
    if top_k > 0:
        threshold = _threshold_of_lanes(top_probs, tl.full([LANES], 1, tl.float32), top_k)
    elif top_p < 1:
        sums = tl.zeros([LANES], tl.float32)
        for first in range(0, VOCAB, LANES):
            probs = tl.exp(
                (_scores(inputs, first + tl.arange(0, LANES), VOCAB) - best) / temperature
            )
            sums += tl.where(probs >= min_p, probs, 0)
        mass = tl.sum(sums)
        threshold = _threshold_of_lanes(top_probs, top_probs, top_p * mass)
    # The margin allows for the same probability being rounded differently in the next loop.
    threshold = tl.maximum(0.999 * threshold, min_p)

    count = 0
    for first in range(0, VOCAB, LANES):
        tokens = first + tl.arange(0, LANES)
        probs = tl.exp((_scores(inputs, tokens, VOCAB) - best) / temperature)
        keep = (probs >= threshold) & (probs > 0)
        places = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(kept_probs + places, probs, keep)
        tl.store(kept_ids + places, tokens, keep)
        count += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()

    if top_k > 0:
        threshold = _threshold_of_kept(kept_probs, count, top_k, False)
        mass = _total_above(kept_probs, count, threshold, True)
    if top_p < 1:
        threshold = tl.maximum(threshold, _threshold_of_kept(kept_probs, count, top_p * mass, True))

    # Inverse CDF: take the last token whose preceding mass is at most `noise` times the total. The
    # first token above the threshold always qualifies, whatever the rounding.
    left, chosen = noise * _total_above(kept_probs, count, threshold, True), -1
    for first in range(0, count, KEPT_BLOCK):
        indices = first + tl.arange(0, KEPT_BLOCK)
        probs_above = tl.load(kept_probs + indices, indices < count, 0)
        probs_above = tl.where(probs_above >= threshold, probs_above, 0)
        reached = (probs_above > 0) & (tl.cumsum(probs_above, 0) - probs_above <= left)
        chosen = tl.maximum(chosen, tl.max(tl.where(reached, indices, -1)))
        left -= tl.sum(probs_above)
    return tl.load(kept_ids + chosen)


@triton.jit
def _threshold_of_lanes(probs: tl.tensor, weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Finds the highest threshold at which the kept lanes' weights sum to `target` or more."""
    bits = 0
    for place in range(30):
        raised = bits + (1 << (29 - place))
        if tl.sum(tl.where(probs >= _as_float(raised), weights, 0)) >= target:
            bits = raised
    return tl.minimum(_as_float(bits), 1)


@triton.jit
def _threshold_of_kept(
    kept_probs: tl.tensor, count: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """Finds the highest threshold at which `_total_above` is `target` or more."""
    bits = 0
    for place in range(30):
        raised = bits + (1 << (29 - place))
        if _total_above(kept_probs, count, _as_float(raised), BY_MASS) >= target:
            bits = raised
    return tl.minimum(_as_float(bits), 1)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.float32, bitcast=True)


@triton.jit
def _total_above(
    kept_probs: tl.tensor, count: tl.tensor, threshold: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """Returns the mass (with BY_MASS) or the number of the tokens at or above `threshold`."""
    sums = tl.zeros([KEPT_BLOCK], tl.float32)
    for first in range(0, count, KEPT_BLOCK):
        indices = first + tl.arange(0, KEPT_BLOCK)
        probs = tl.load(kept_probs + indices, indices < count, -1)
        sums += tl.where(probs >= threshold, probs if BY_MASS else 1.0, 0)
    return tl.sum(sums)


@triton.jit
def _store_logprobs(
    logits: tl.tensor,
    chosen: tl.tensor,
    num_logprobs: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    value, token = _best_after(logits, float("inf"), -1, VOCAB, LANES)
    sums = tl.zeros([LANES], tl.float32)
    for first in range(0, VOCAB, LANES):
        sums += tl.exp(_logits(logits, first + tl.arange(0, LANES), VOCAB) - value)
    log_sum = value + tl.log(tl.sum(sums))
    tl.store(logprobs, tl.load(logits + chosen).to(tl.float32) - log_sum)
    for column in range(1, num_logprobs):
        tl.store(ids + column, token)
        tl.store(logprobs + column, value - log_sum)
        value, token = _best_after(logits, value, token, VOCAB, LANES)


@triton.jit
def _best_after(
    logits: tl.tensor, value: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Returns the logit and id that rank next after (`value`, `token`). Ties go to the lower id."""
    tops, top_ids = tl.full([LANES], float("-inf"), tl.float32), tl.zeros([LANES], tl.int32)
    for first in range(0, VOCAB, LANES):
        tokens = first + tl.arange(0, LANES)
        values = _logits(logits, tokens, VOCAB)
        better = ((values < value) | ((values == value) & (tokens > token))) & (values > tops)
        tops, top_ids = tl.where(better, values, tops), tl.where(better, tokens, top_ids)
    best = tl.max(tops)
    return best, tl.min(tl.where(tops == best, top_ids, VOCAB))
