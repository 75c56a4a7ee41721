"""On the native kernels a request's logprobs do not depend on how it was scheduled."""

from dataclasses import replace

import pytest

from chats import CHATS, picture, user
from hybrids import IMAGE_TOKENS, SMALL_IMAGES, hybrid
from rig import Rig, kv_bytes
from vlm_server.kernels.cpu.library import runnable_variants
from vlm_server.types.sampling import SamplingParams

SEEDED = SamplingParams(temperature=0.9, top_p=0.9, seed=7, logprobs=20, max_tokens=40)
CROWD = [*CHATS.values(), *([user(picture(60, 40, n), "Go on. " * n)] for n in range(11))]
# A few tokens are favoured, so that drafts are proposed, and some of them accepted.
REPEATING = replace(SEEDED, logprobs=5, logit_bias=dict.fromkeys(range(40, 43), 30))
HYBRID_CROWD = [
    CHATS["text"],
    [user("Compare", picture(90, 200), "with", picture(260, 90), "please.")],
    *([user("Go on. " * 3 * n, picture(200, 200), f"Question {n % 2}?")] for n in (0, 1, 1, 2)),
]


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

    timed = rig(clock=lambda: slow_encoders_time(timed.plans))
    assert timed.answers(*CROWD, sampling=SEEDED) == alone
    assert any(0 < plan.encode_until < 1 for plan in timed.plans)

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


def check_any_schedule(model, kernels):
    """Checks a model with recurrent or sliding layers. Its prompts and images exceed the window."""

    def rig(**settings):
        settings = {"max_model_len": 320, "max_num_seqs": 8} | SMALL_IMAGES | settings
        return Rig(model, cpu_kernels=kernels, **settings)

    plain = rig(enable_prefix_caching=False, enable_chunked_prefill=False)
    alone = [plain.answer(chat, sampling=REPEATING) for chat in HYBRID_CROWD]

    def check(rig, count=None):
        assert rig.answers(*HYBRID_CROWD[:count], sampling=REPEATING) == alone[:count]
        return rig.engine.scheduler.totals

    usual = rig()
    check(usual)
    assert max(len(plan.chunks) for plan in usual.plans) == len(HYBRID_CROWD)
    check(usual)
    assert all(chunk.start > 0 for chunk in usual.chunks)

    two_way = usual.deployment.limits.bidirectional_spans
    for tokens in (IMAGE_TOKENS, IMAGE_TOKENS + 13) if two_way else (1, 7):
        check(rig(max_num_batched_tokens=tokens), 3)
    check(rig(max_num_batched_tokens=300, prefill_buckets=[IMAGE_TOKENS + 2 if two_way else 24]))

    lookup = {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    speculative = rig(speculative_config=lookup)
    for _ in "computed", "cached":
        totals = check(speculative, 3)
    assert 10 < totals["accepted_tokens"] < totals["draft_tokens"]
    assert speculative.chunks[0].start > 0

    # One context of pages, and several of every other kind, so that the pages run out first.
    limits = speculative.deployment.limits
    cramped = tuple(
        group._replace(num_pages=1 + limits.pages_per_context)
        if group.spec.name == "full attention"
        else group
        for group in limits.cache_groups
    )
    speculative.restart(cache_groups=cramped)
    assert check(speculative)["preemptions"]

    # Every pool has just one page or slot more than a single sequence needs.
    least = (g._replace(num_pages=2 + limits.pages_per_sequence(g.spec)) for g in cramped)
    speculative.restart(cache_groups=tuple(least))
    check(speculative)


@pytest.mark.parametrize("name", ["recurrent", "two-way tail"])
def test_states_and_windows_keep_the_bits_under_any_schedule(tmp_path_factory, name):
    check_any_schedule(hybrid(name, tmp_path_factory), "auto")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recurrent", "two-way", "experts", "tail"])
@pytest.mark.parametrize("kernels", runnable_variants())
def test_states_and_windows_keep_the_bits_on_every_kernel(tmp_path_factory, name, kernels):
    check_any_schedule(hybrid(name, tmp_path_factory), kernels)


def test_async_scheduling_changes_no_answer(qwen):
    sampling = replace(SEEDED, max_tokens=20, logit_bias={40: 2})
    overlapped = Rig(qwen, async_scheduling=True, max_num_seqs=3, max_num_batched_tokens=50)
    assert overlapped.answers(*CROWD, sampling=sampling) == Rig(qwen).answers(
        *CROWD, sampling=sampling
    )
    assert {chunk.source_chunk for chunk in overlapped.chunks} == {None, 0, 1, 2}


@pytest.mark.parametrize("bits", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_quantized_weights_and_cache_keep_the_same_bits_too(qwen, variant, bits):
    rounded = {"cpu_kernels": variant, "quantization": bits, "kv_cache_dtype": "fp8_e4m3"}
    plain = Rig(qwen, enable_prefix_caching=False, enable_chunked_prefill=False, **rounded)
    alone = [plain.answer(chat, sampling=SEEDED) for chat in CROWD]
    assert Rig(qwen, max_num_batched_tokens=50, **rounded).answers(*CROWD, sampling=SEEDED) == alone
