"""Compares an engine's answers with transformers, for the device check."""

import torch

import oracle
from rig import GREEDY

TOLERANCES = {"bfloat16": 0.12, "float32": 2e-4}
TYPICAL_RATIO, WORST_RATIO = 1.5, 4  # to the errors of transformers' own bfloat16, as in `verify`
FEW_GRAPHS = {
    "max_model_len": 512,
    "vision_buckets": [1024],
    "prefill_buckets": [128],
    "decode_buckets": [1, 8],
}
TEXT_CHATS = [
    [{"role": "user", "content": "The river runs past the market. Où est le 橋? " * count}]
    for count in (1, 3, 9)
]


def worst_gap(rig, *chats, sampling=GREEDY, inputs=oracle.inputs):
    """Runs the chats as one batch, and returns the largest error in their log-probabilities."""
    answers = rig.answers(*chats, sampling=sampling)
    return oracle.largest_gap(rig.deployment.checkpoint.folder, chats, answers, inputs)


def answers_alone_and_together(llm, chats):
    """Returns pairs of a chat and its output: the first chat alone, and then all in one batch."""
    outputs = (llm.chat(batch, GREEDY, use_tqdm=False) for batch in (chats[:1], chats))
    return [pair for batch in outputs for pair in zip(chats, batch, strict=False)]


def assert_agreement(model, answered, dtype, record_property, inputs=oracle.inputs):
    """Asserts that the log-probabilities are within the tolerance, and records the worst error.

    An accelerator rounds activations to bfloat16, with which transformers itself exceeds the
    tolerance on some of the models. Our errors must then be of the size of its errors.
    """
    cases = [(inputs(model, chat), oracle.tokens_of(output)) for chat, output in answered]
    worst = torch.tensor([oracle.gap_after(model, *case) for case in cases]).max().item()
    record_property("error", f"{worst:.2g} of {TOLERANCES[dtype]}")
    if worst < TOLERANCES[dtype]:
        return
    assert dtype == "bfloat16", f"an error of {worst:.2g}"
    ours, theirs = torch.cat([_errors(model, *case) for case in cases], 1)
    ratio = (ours.norm(dim=1).mean() / theirs.norm(dim=1).mean()).item()
    record_property("beside transformers' bfloat16", f"{ratio:.2f} times, of {TYPICAL_RATIO}")
    assert ratio < TYPICAL_RATIO
    assert worst < WORST_RATIO * theirs.abs().max().item()


def _errors(model, given, answer):
    """Returns [2, answer tokens, likeliest tokens]: our errors, and transformers' in bfloat16."""
    drawn = [token.token_id for token in answer]
    ids = torch.tensor([[token_id for token_id, _ in token.logprobs] for token in answer])
    ours = torch.tensor([[value for _, value in token.logprobs] for token in answer])
    networks = oracle.model(model), oracle.model(model, torch.bfloat16)
    networks[1].set_experts_implementation("eager")  # the default refuses the small experts' sizes
    right, rounded = (oracle.logprobs_after(each, given, drawn).gather(1, ids) for each in networks)
    return torch.stack([ours, rounded]) - right
