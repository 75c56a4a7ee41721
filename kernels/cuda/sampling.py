"""Chooses each row's token, as kernels/reference/sampling.py defines. A program takes one row.

The reference searches the whole vocabulary 60 times for the floors of top-k and top-p. Here each
lane keeps the best score that it met. A floor among those is no higher than the true one, so only
the few tokens above it are kept and searched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.backend import MAX_TOP_LOGPROBS, NO_TOKEN, SamplingTensors

MOST_LANES = 4096
KEPT_AT_ONCE = tl.constexpr(1024)
COLUMNS = tl.constexpr(1 + MAX_TOP_LOGPROBS)
NONE = tl.constexpr(NO_TOKEN)


def sample(logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    ids = logits.new_empty(rows, 1 + MAX_TOP_LOGPROBS, dtype=torch.int32)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    kept = logprobs.new_empty(rows, vocab), ids.new_empty(rows, vocab)
    sizes = sampling.controls.shape[1], vocab, min(MOST_LANES, triton.next_power_of_2(vocab))
    _sample[(rows,)](logits, *sampling, *kept, ids, logprobs, *sizes, num_warps=16)
    return ids, logprobs


@triton.jit
def _sample(
    logits: tl.tensor,
    controls: tl.tensor,
    bias: tl.tensor,
    seen: tl.tensor,
    kept_odds: tl.tensor,
    kept_ids: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    CONTROLS: tl.constexpr,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own, controls = row * VOCAB, controls + row * CONTROLS  # in the order of `SamplingControls`
    penalty, has_penalties = tl.load(controls + 5), tl.load(controls + 6) != 0
    inputs = (logits + own, bias + own, seen + own, penalty, has_penalties)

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
        chosen = _draw(inputs, controls, tops, kept_odds + own, kept_ids + own, VOCAB, LANES)
    tl.store(ids + row * COLUMNS, chosen)
    wanted = tl.load(controls + 7).to(tl.int32)
    if (wanted > 0) & (chosen != NONE):
        results = ids + row * COLUMNS, logprobs + row * COLUMNS
        _rank(logits + own, chosen, wanted, *results, VOCAB, LANES)


@triton.jit
def _scores(inputs: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    logits, bias, seen, penalty, has_penalties = inputs
    scores = _logits(logits, tokens, VOCAB)
    if has_penalties:
        discouraged = tl.where(scores > 0, scores / penalty, scores * penalty)
        scores = tl.where(tl.load(seen + tokens, tokens < VOCAB, 0) != 0, discouraged, scores)
        scores += tl.load(bias + tokens, tokens < VOCAB, 0)
    return scores


@triton.jit
def _logits(logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    real = tokens < VOCAB
    return tl.where(real, tl.load(logits + tokens, real, 0).to(tl.float32), float("-inf"))


@triton.jit
def _draw(
    inputs: tl.tensor,
    controls: tl.tensor,
    tops: tl.tensor,
    kept_odds: tl.tensor,
    kept_ids: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    temperature, top_k, top_p = tl.load(controls), tl.load(controls + 1), tl.load(controls + 2)
    min_p, noise, best = tl.load(controls + 3), tl.load(controls + 4), tl.max(tops)
    top_odds, floor, mass = tl.exp((tops - best) / temperature), 0.0, 0.0
    if top_k > 0:
        floor = _floor_of_lanes(top_odds, tl.full([LANES], 1, tl.float32), top_k)
    elif top_p < 1:
        sums = tl.zeros([LANES], tl.float32)
        for first in range(0, VOCAB, LANES):
            odds = tl.exp(
                (_scores(inputs, first + tl.arange(0, LANES), VOCAB) - best) / temperature
            )
            sums += tl.where(odds >= min_p, odds, 0)
        mass = tl.sum(sums)
        floor = _floor_of_lanes(top_odds, top_odds, top_p * mass)
    floor = tl.maximum(0.999 * floor, min_p)  # the same odds may come out rounded another way

    count = 0
    for first in range(0, VOCAB, LANES):
        tokens = first + tl.arange(0, LANES)
        odds = tl.exp((_scores(inputs, tokens, VOCAB) - best) / temperature)
        keep = (odds >= floor) & (odds > 0)
        places = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(kept_odds + places, odds, keep)
        tl.store(kept_ids + places, tokens, keep)
        count += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()

    if top_k > 0:
        floor = _floor_of_kept(kept_odds, count, top_k, False)
        mass = _worth(kept_odds, count, floor, True)
    if top_p < 1:
        floor = tl.maximum(floor, _floor_of_kept(kept_odds, count, top_p * mass, True))

    # The last token that the sum has not passed the noise before. Rounding cannot leave none.
    left, chosen = noise * _worth(kept_odds, count, floor, True), -1
    for first in range(0, count, KEPT_AT_ONCE):
        spots = first + tl.arange(0, KEPT_AT_ONCE)
        shares = tl.load(kept_odds + spots, spots < count, 0)
        shares = tl.where(shares >= floor, shares, 0)
        reached = (shares > 0) & (tl.cumsum(shares, 0) - shares <= left)
        chosen = tl.maximum(chosen, tl.max(tl.where(reached, spots, -1)))
        left -= tl.sum(shares)
    return tl.load(kept_ids + chosen)


@triton.jit
def _floor_of_lanes(odds: tl.tensor, worth: tl.tensor, target: tl.tensor) -> tl.tensor:
    bits = 0
    for place in range(30):
        raised = bits + (1 << (29 - place))
        if tl.sum(tl.where(odds >= _as_odds(raised), worth, 0)) >= target:
            bits = raised
    return tl.minimum(_as_odds(bits), 1)


@triton.jit
def _floor_of_kept(
    kept_odds: tl.tensor, count: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    bits = 0
    for place in range(30):
        raised = bits + (1 << (29 - place))
        if _worth(kept_odds, count, _as_odds(raised), BY_MASS) >= target:
            bits = raised
    return tl.minimum(_as_odds(bits), 1)


@triton.jit
def _as_odds(bits: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.float32, bitcast=True)


@triton.jit
def _worth(
    kept_odds: tl.tensor, count: tl.tensor, floor: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The mass, or else the number, of the tokens at or above `floor`."""
    sums = tl.zeros([KEPT_AT_ONCE], tl.float32)
    for first in range(0, count, KEPT_AT_ONCE):
        spots = first + tl.arange(0, KEPT_AT_ONCE)
        odds = tl.load(kept_odds + spots, spots < count, -1)
        sums += tl.where(odds >= floor, odds if BY_MASS else 1.0, 0)
    return tl.sum(sums)


@triton.jit
def _rank(
    logits: tl.tensor,
    chosen: tl.tensor,
    wanted: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    value, token = _best_after(logits, float("inf"), -1, VOCAB, LANES)
    sums = tl.zeros([LANES], tl.float32)
    for first in range(0, VOCAB, LANES):
        sums += tl.exp(_logits(logits, first + tl.arange(0, LANES), VOCAB) - value)
    whole = value + tl.log(tl.sum(sums))
    tl.store(logprobs, tl.load(logits + chosen).to(tl.float32) - whole)
    for column in range(1, wanted):
        tl.store(ids + column, token)
        tl.store(logprobs + column, value - whole)
        value, token = _best_after(logits, value, token, VOCAB, LANES)


@triton.jit
def _best_after(
    logits: tl.tensor, value: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The next in the order of falling logits, and of rising ids among equals."""
    tops, top_ids = tl.full([LANES], float("-inf"), tl.float32), tl.zeros([LANES], tl.int32)
    for first in range(0, VOCAB, LANES):
        tokens = first + tl.arange(0, LANES)
        values = _logits(logits, tokens, VOCAB)
        better = ((values < value) | ((values == value) & (tokens > token))) & (values > tops)
        tops, top_ids = tl.where(better, values, tops), tl.where(better, tokens, top_ids)
    best = tl.max(tops)
    return best, tl.min(tl.where(tops == best, top_ids, VOCAB))
