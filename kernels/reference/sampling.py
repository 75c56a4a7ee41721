"""Sampling with no sort, argmax or random op, none of which Trainium runs."""

import torch
from torch import Tensor

from vlm_server.kernels.backend import MAX_TOP_LOGPROBS, NO_TOKEN, SamplingTensors


def sample(logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
    temperature, top_k, top_p, min_p, noise, penalty, _, _, forced = sampling.controls.T[..., None]
    discouraged = torch.where(logits > 0, logits / penalty, logits * penalty)
    scores = torch.where(sampling.seen != 0, discouraged, logits) + sampling.bias
    scores = scores - scores.amax(-1, keepdim=True)
    # Without a finite best score, the subtraction has made NaN too.
    is_sound = (scores <= 0).int().amin(-1, keepdim=True) > 0

    odds = (scores / torch.where(temperature > 0, temperature, 1)).exp()  # the best token's are 1
    floor = torch.where(top_k > 0, _highest_floor(odds, torch.ones_like(odds), top_k), 0)
    odds = odds * (odds >= floor.maximum(min_p))
    floor = _highest_floor(odds, odds, top_p * odds.sum(-1, keepdim=True))
    odds = odds * (odds >= torch.where(top_p < 1, floor.clamp(max=1), 0))

    running = odds.cumsum(-1)
    drawn = (running >= noise * running[:, -1:]) & (odds > 0)
    chosen = _first(torch.where(temperature > 0, drawn, scores == 0))
    chosen = torch.where(forced >= 0, forced.int(), chosen)

    logprobs = logits.log_softmax(-1)
    ids = torch.cat([chosen, logprobs.topk(MAX_TOP_LOGPROBS).indices.int()], -1)
    drawn_ids = torch.cat([torch.where(is_sound, chosen, NO_TOKEN), ids[:, 1:]], -1)
    return drawn_ids, logprobs.gather(-1, ids)


def _highest_floor(odds: Tensor, worth: Tensor, target: Tensor) -> Tensor:
    """The highest value such that the tokens at or above it are worth `target` together.

    Floats from 0 to 1 are ordered as their bits are, so it is found exactly, bit by bit.
    """
    bits = odds.view(torch.int32)
    floor = torch.zeros_like(bits[:, :1])
    for bit in reversed(range(30)):
        raised = floor + (1 << bit)
        enough = torch.where(bits >= raised, worth, 0).sum(-1, keepdim=True) >= target
        floor = torch.where(enough, raised, floor)
    return floor.view(torch.float32)


def _first(marks: Tensor) -> Tensor:
    ids = torch.arange(marks.shape[-1], dtype=torch.int32, device=marks.device)
    return torch.where(marks, ids, marks.shape[-1] - 1).amin(-1, keepdim=True)
