"""On the native kernels a request's logprobs do not depend on how it was scheduled."""

from dataclasses import replace

import pytest

from chats import CHATS, picture, user
from rig import Rig, kv_bytes
from vlm_server.types.sampling import SamplingParams

SEEDED = SamplingParams(temperature=0.9, top_p=0.9, seed=7, logprobs=20, max_tokens=40)
CROWD = [*CHATS.values(), *([user(picture(60, 40, n), "Go on. " * n)] for n in range(11))]


def slow_encoders_time(plans):
    """Returns a fake time in which a step takes 1 and an encoder batch 100, so encoding pauses."""
    now = done = 0
    for plan in plans:
        if plan.encode_until:
            now += 100 * (plan.encode_until - (0 if plan.encode else done))
            done = plan.encode_until
    return now + len(plans)


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
def test_alone_in_a_crowd_chunked_cached_or_preempted(request, family, variant):
    model = request.getfixturevalue(family)

    def rig(**settings):
        return Rig(model, cpu_kernels=variant, **settings)

    plain = rig(enable_prefix_caching=False, enable_chunked_prefill=False)
    alone = [plain.answer(chat, sampling=SEEDED) for chat in CROWD]

    usual = rig()
    assert usual.answers(*CROWD, sampling=SEEDED) == alone
    assert max(len(plan.chunks) for plan in usual.plans) == len(CROWD)
    assert usual.answers(*CROWD, sampling=SEEDED) == alone
    assert usual.chunks[0].start > 0

    for tokens in (1, 7):
        assert rig(max_num_batched_tokens=tokens).answers(*CROWD[:3], sampling=SEEDED) == alone[:3]

    paced = rig(clock=lambda: slow_encoders_time(paced.plans))
    assert paced.answers(*CROWD, sampling=SEEDED) == alone
    assert any(0 < plan.encode_until < 1 for plan in paced.plans)

    cramped = rig(kv_cache_memory_bytes=kv_bytes(model, 1024), block_size=32)
    assert cramped.answers(*CROWD, sampling=SEEDED) == alone
    assert cramped.engine.scheduler.totals["preemptions"]


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(temperature=0, logprobs=5, max_tokens=60),
        SamplingParams(temperature=0.5, top_k=3, seed=1, logprobs=5, max_tokens=60),
        SamplingParams(temperature=0, frequency_penalty=0.02, logprobs=5, max_tokens=60),
    ],
    ids=["greedy", "sampled", "penalised"],
)
def test_draft_tokens_change_no_answer(qwen, variant, sampling):
    lookup = {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    sampling = replace(sampling, logit_bias=dict.fromkeys(range(40, 52), 30))  # so that it repeats
    plain = Rig(qwen, cpu_kernels=variant)
    speculative = Rig(qwen, cpu_kernels=variant, speculative_config=lookup, max_num_seqs=6)
    chats = CROWD[:3]
    assert speculative.answers(*chats, sampling=sampling) == plain.answers(
        *chats, sampling=sampling
    )
    totals = speculative.engine.scheduler.totals
    assert 10 < totals["accepted_tokens"] < totals["draft_tokens"]


def test_async_scheduling_changes_no_answer(qwen):
    sampling = replace(SEEDED, max_tokens=20, logit_bias={40: 2})
    ahead = Rig(qwen, ahead=True, max_num_seqs=3, max_num_batched_tokens=50)
    assert ahead.answers(*CROWD, sampling=sampling) == Rig(qwen).answers(*CROWD, sampling=sampling)
    assert {chunk.source_chunk for chunk in ahead.chunks} == {None, 0, 1, 2}


def test_quantized_weights_and_cache_keep_the_same_bits_too(qwen, variant):
    rounded = {"cpu_kernels": variant, "quantization": "int8", "kv_cache_dtype": "fp8_e4m3"}
    plain = Rig(qwen, enable_prefix_caching=False, enable_chunked_prefill=False, **rounded)
    alone = [plain.answer(chat, sampling=SEEDED) for chat in CROWD]
    assert Rig(qwen, max_num_batched_tokens=50, **rounded).answers(*CROWD, sampling=SEEDED) == alone
