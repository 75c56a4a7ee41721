"""The reference sampler, written within Trainium's limits.

It avoids sort, argmax and random ops, which do not run there. Neuron compiles a cumulative sum of
N values as a product with an N by N constant, and `topk` only up to 16,384 values. So both work in
two levels: first on the vocabulary's blocks, and then inside the chosen blocks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.backend import MAX_TOP_LOGPROBS, NO_TOKEN
from vlm_server.kernels.batches import SamplingTensors

DRAW_BLOCK = 512
TOP_K_BLOCK = 128


def sample(logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
    controls = sampling.controls.T[..., None]
    temperature, top_k, top_p, min_p, noise, penalty, has_penalties, _, forced = controls
    penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
    penalized = torch.where(sampling.seen != 0, penalized, logits) + sampling.bias
    scores = torch.where(has_penalties != 0, penalized, logits)
    scores = scores - scores.amax(-1, keepdim=True)
    # If the best score was NaN or infinite, the subtraction gave NaN, which fails this comparison.
    is_valid = (scores <= 0).int().amin(-1, keepdim=True) > 0

    probs = (scores / torch.where(temperature > 0, temperature, 1)).exp()  # unnormalised; max is 1
    # With a small top-k both thresholds are among the best tokens, which saves 60 passes.
    best = _top_k(probs, sampling.max_top_k)[0] if sampling.max_top_k else probs
    find = _find_threshold_among_few if sampling.max_top_k else _find_threshold
    threshold = torch.where(top_k > 0, find(best, torch.ones_like(best), top_k), 0).maximum(min_p)
    probs = probs * (probs >= threshold)
    best = best * (best >= threshold) if sampling.max_top_k else probs
    threshold = find(best, best, top_p * probs.sum(-1, keepdim=True))
    probs = probs * (probs >= torch.where(top_p < 1, threshold.clamp(max=1), 0))

    token = torch.where(temperature > 0, _draw(probs, noise), _first_true(scores == 0))
    token = torch.where(forced >= 0, forced.int(), token)

    logprobs = logits.log_softmax(-1)
    ids = torch.cat([token, _top_k(logprobs, MAX_TOP_LOGPROBS)[1]], -1)
    result_ids = torch.cat([torch.where(is_valid, token, NO_TOKEN), ids[:, 1:]], -1)
    return result_ids, logprobs.gather(-1, ids.clamp(0, logits.shape[1] - 1))


def _find_threshold(probs: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Finds the highest threshold at which the weights of the kept tokens sum to `target` or more.

    Floats from 0 to 1 sort as their bit patterns do, so a binary search over the bits is exact.
    """
    bits = probs.view(torch.int32)
    threshold = torch.zeros_like(bits[:, :1])
    for bit in reversed(range(30)):
        raised = threshold + (1 << bit)
        enough = torch.where(bits >= raised, weights, 0).sum(-1, keepdim=True) >= target
        threshold = torch.where(enough, raised, threshold)
    return threshold.view(torch.float32)


def _find_threshold_among_few(probs: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Finds the threshold by trying each value. It is 0 if all weights fall short of `target`."""
    kept = torch.where(probs[:, None] >= probs[..., None], weights[:, None], 0).sum(-1)
    return torch.where(kept >= target, probs, 0).amax(-1, keepdim=True)


def _draw(probs: Tensor, noise: Tensor) -> Tensor:
    """Returns the first token at which the cumulative probability reaches `noise` of the total."""
    blocks = _in_blocks(probs, DRAW_BLOCK, 0)
    block, noise_in_block = _inverse_cdf(blocks.sum(-1), noise)
    offset, _ = _inverse_cdf(_gather_blocks(blocks, block), noise_in_block)
    return block * DRAW_BLOCK + offset


def _inverse_cdf(weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the entry in which `fraction` of the total weight lies, and how far into it.

    An entry of weight zero is never chosen, however the sums are rounded.
    """
    cumulative = torch.where(weights > 0, weights.cumsum(-1), -1)
    target = fraction * cumulative.amax(-1, keepdim=True)
    index = _first_true(cumulative >= target)
    beyond = (cumulative.gather(-1, index) - target) / weights.gather(-1, index)
    return index, (1 - beyond).clamp(0, 1)


def _top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's k largest values, best first, and their int32 indices.

    They all lie in the k blocks whose maxima are largest.
    """
    blocks = _in_blocks(values, TOP_K_BLOCK, float("-inf"))
    _, best_blocks = _bounded_top_k(blocks.amax(-1), k)
    best, places = _bounded_top_k(_gather_blocks(blocks, best_blocks), k)
    offsets = torch.arange(TOP_K_BLOCK, dtype=torch.int32, device=values.device)
    ids = (best_blocks[..., None] * TOP_K_BLOCK + offsets).flatten(1)
    return best, ids.gather(-1, places).clamp(max=values.shape[1] - 1)


def _bounded_top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Runs `topk` and clamps its indices, because Neuron needs a bound on a gather's index."""
    best, indices = values.topk(min(k, values.shape[1]))
    return best, indices.clamp(0, values.shape[1] - 1).int()


def _in_blocks(values: Tensor, width: int, padding: float) -> Tensor:
    """Returns [rows, blocks, width]."""
    padded = F.pad(values, (0, -values.shape[1] % width), value=padding)
    return padded.reshape(len(values), -1, width)


def _gather_blocks(blocks: Tensor, chosen: Tensor) -> Tensor:
    """Returns the values of each row's `chosen` blocks, end to end."""
    rows, count, _ = blocks.shape
    firsts = count * torch.arange(rows, dtype=torch.int32, device=blocks.device)
    indices = (firsts[:, None] + chosen).flatten()
    return blocks.flatten(0, 1).index_select(0, indices).reshape(rows, -1)


def _first_true(mask: Tensor) -> Tensor:
    ids = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    return torch.where(mask, ids, mask.shape[-1] - 1).amin(-1, keepdim=True)
