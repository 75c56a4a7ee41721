"""Prompts share prefill graphs, and decode rows join them, with no change to any answer."""

import time
from dataclasses import replace

import pytest
import torch

import oracle
from chats import CHATS, picture, user
from rig import GREEDY, Rig
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.types.request import Request
from vlm_server.types.sampling import SamplingParams

SEEDED = SamplingParams(temperature=0.9, seed=7, logprobs=20, max_tokens=4)
UNCACHED = {"enable_prefix_caching": False}


def text_prompts(rig, lengths):
    """Returns distinct prompts with exactly these numbers of tokens."""
    prompts = (rig.prompts.build([user("x" * 600)]) for _ in lengths)
    return [
        replace(
            prompt,
            token_ids=(prompt.token_ids[:length] + index) % 200,
            positions=prompt.positions[:length],
        )
        for index, (prompt, length) in enumerate(zip(prompts, lengths, strict=True))
    ]


def generate(rig, *waves, sampling=SEEDED):
    """Adds one wave of prompts before each step, and returns every prompt's sampled tokens."""
    answers, waves = [], list(waves)
    rig.runner.graph_stats.buckets.clear()
    while waves or rig.engine.scheduler.has_work:
        for prompt in waves.pop(0) if waves else ():
            request = Request(len(answers), prompt, sampling, sampling.max_tokens, frozenset())
            rig.engine.scheduler.add(request)
            answers.append([])
        for output in rig.engine.step():
            answers[output.request_id] += *output.prompt_logprobs, output.sampled
    return answers


def prefills(rig):
    """Returns the runs and the real rows of each prefill bucket that was used."""
    buckets = rig.runner.graph_stats.buckets
    return {size: counts for (kind, size), counts in buckets.items() if kind == "prefill"}


def test_32_short_prompts_share_one_prefill_and_keep_their_bits(qwen, variant):
    rig = Rig(qwen, cpu_kernels=variant, clock=time.monotonic, **UNCACHED)
    prompts = text_prompts(rig, [16] * 32)
    together = generate(rig, prompts)
    assert prefills(rig) == {512: (1, 512)}
    assert together == [generate(rig, [prompt])[0] for prompt in prompts]
    assert len(set(map(tuple, together))) == 32


def test_decode_rows_and_their_draft_tokens_join_a_prefill(qwen, variant):
    lookup = {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 1}
    rig = Rig(qwen, cpu_kernels=variant, speculative_config=lookup, **UNCACHED)
    early, late = text_prompts(rig, [40, 20])
    sampling = replace(SEEDED, max_tokens=8, logit_bias={int(early.token_ids[-1]): 100})
    together = generate(rig, [early], [late], sampling=sampling)
    drafts = rig.plans[1].chunks[0].num_draft_tokens
    assert drafts
    assert prefills(rig) == {64: (1, 40), 32: (1, 1 + drafts + 20)}
    assert together == [generate(rig, [each], sampling=sampling)[0] for each in (early, late)]


def test_scored_prompts_get_their_own_rows_when_split_and_packed(qwen):
    sampling = replace(SEEDED, prompt_logprobs=1)
    rig = Rig(qwen, prefill_buckets=[32], max_num_batched_tokens=100, **UNCACHED)
    prompts = text_prompts(rig, [40, 22])
    together = generate(rig, prompts, sampling=sampling)
    assert prefills(rig) == {32: (2, 62)}
    assert len(together[0]) == 39 + sampling.max_tokens
    assert together == [generate(rig, [prompt], sampling=sampling)[0] for prompt in prompts]


def test_the_reference_ops_pack_pictures_and_agree_with_transformers(qwen):
    rig = Rig(qwen, dtype="float32", prefill_buckets=[512])
    chats = [CHATS["text"], *([user("See", picture(64, 50 + 30 * n, n))] for n in range(3))]
    answers = generate(
        rig,
        *([rig.prompts.build(chat) for chat in wave] for wave in (chats[:1], chats[1:])),
        sampling=GREEDY,
    )
    assert prefills(rig)[512][0] == 2
    for chat, answer in zip(chats, answers, strict=True):
        assert oracle.gap(qwen, chat, answer) < 2e-4


@pytest.mark.parametrize(
    ("lengths", "max_prefill_seqs", "expected"),
    [
        ([16] * 4, None, {64: (1, 64)}),
        ([16] * 4, 1, {32: (4, 64)}),
        ([16] * 4, 3, {64: (1, 48), 32: (1, 16)}),
        ([128, 1], None, {128: (1, 128), 32: (1, 1)}),  # together they would be padded to 256
        ([17] * 17, None, {512: (1, 16 * 17), 32: (1, 17)}),  # 16 fill the context's 32 pages
    ],
)
def test_a_back_end_that_pads_packs_only_where_it_gains(qwen, lengths, max_prefill_seqs, expected):
    ops = ReferenceBackend(torch.float32)
    ops.max_prefill_seqs = max_prefill_seqs
    rig = Rig(qwen, ops, dtype="float32", **UNCACHED)
    generate(rig, text_prompts(rig, lengths), sampling=replace(GREEDY, max_tokens=1))
    assert prefills(rig) == expected


def test_a_large_bucket_does_not_make_prompts_pay_for_more_of_each_others_keys(qwen):
    rig = Rig(qwen, dtype="float32", enable_chunked_prefill=False, max_model_len=1024, **UNCACHED)
    generate(rig, text_prompts(rig, [256] * 4), sampling=replace(GREEDY, max_tokens=1))
    assert prefills(rig) == {512: (2, 1024)}
