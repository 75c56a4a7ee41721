import pytest
import torch

import oracle
from chats import TEXT
from rig import Rig
from vlm_server.types.sampling import SamplingParams


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": -0.5}, {"repetition_penalty": 3}]
)
def test_greedy_answers_follow_the_penalties(qwen_thinking, penalty):
    rig, plain = Rig(qwen_thinking, dtype="float32"), SamplingParams(temperature=0, max_tokens=60)
    before = rig.answer(TEXT, sampling=plain)
    params = SamplingParams(temperature=0, max_tokens=60, **penalty)
    answer = rig.answer(TEXT, sampling=params)
    assert answer != before
    assert rig.answer(TEXT, sampling=plain) == before

    prompt = oracle.inputs(qwen_thinking, TEXT)["input_ids"][0].tolist()
    ids = [token.token_id for token in answer]
    logits = oracle.model(qwen_thinking)(torch.tensor([prompt + ids])).logits[0].detach()
    for step, row in enumerate(logits[len(prompt) - 1 : -1]):
        for seen in set(prompt + ids[:step]):
            row[seen] *= params.repetition_penalty ** (-1 if row[seen] > 0 else 1)
        for said in set(ids[:step]):
            row[said] -= params.presence_penalty + params.frequency_penalty * ids[:step].count(said)
        assert row.argmax() == ids[step]
