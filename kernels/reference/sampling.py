"""The reference sampler. It avoids sort, argmax and random ops, which Trainium does not run."""

import torch
from torch import Tensor

from vlm_server.kernels.backend import MAX_TOP_LOGPROBS, NO_TOKEN
from vlm_server.kernels.batches import SamplingTensors


def sample(logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
    temperature, top_k, top_p, min_p, noise, penalty, _, _, forced = sampling.controls.T[..., None]
    penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
    scores = torch.where(sampling.seen != 0, penalized, logits) + sampling.bias
    scores = scores - scores.amax(-1, keepdim=True)
    # If the best score was NaN or infinite, the subtraction gave NaN, which fails this comparison.
    is_valid = (scores <= 0).int().amin(-1, keepdim=True) > 0

    probs = (scores / torch.where(temperature > 0, temperature, 1)).exp()  # unnormalised; max is 1
    threshold = torch.where(top_k > 0, _find_threshold(probs, torch.ones_like(probs), top_k), 0)
    probs = probs * (probs >= threshold.maximum(min_p))
    threshold = _find_threshold(probs, probs, top_p * probs.sum(-1, keepdim=True))
    probs = probs * (probs >= torch.where(top_p < 1, threshold.clamp(max=1), 0))

    cumulative = probs.cumsum(-1)
    reached = (cumulative >= noise * cumulative[:, -1:]) & (probs > 0)
    token = _first_true(torch.where(temperature > 0, reached, scores == 0))
    token = torch.where(forced >= 0, forced.int(), token)

    logprobs = logits.log_softmax(-1)
    ids = torch.cat([token, logprobs.topk(MAX_TOP_LOGPROBS).indices.int()], -1)
    result_ids = torch.cat([torch.where(is_valid, token, NO_TOKEN), ids[:, 1:]], -1)
    return result_ids, logprobs.gather(-1, ids)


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


def _first_true(mask: Tensor) -> Tensor:
    ids = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    return torch.where(mask, ids, mask.shape[-1] - 1).amin(-1, keepdim=True)
