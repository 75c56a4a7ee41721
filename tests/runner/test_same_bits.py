"""On the native kernels a request's logprobs do not depend on how it was scheduled."""

import pytest

from chats import CHATS, picture, user
from rig import Rig, kv_bytes
from vlm_server.types.sampling import SamplingParams

SEEDED = SamplingParams(temperature=0.9, top_p=0.9, seed=7, logprobs=20, max_tokens=40)
CROWD = [*CHATS.values(), *([user(picture(60, 40, n), "Go on. " * n)] for n in range(11))]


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

    cramped = rig(kv_cache_memory_bytes=kv_bytes(model, 1024), block_size=32)
    assert cramped.answers(*CROWD, sampling=SEEDED) == alone
    assert cramped.engine.scheduler.totals["preemptions"]
