"""On the native kernels an answer has the same bits on any number of threads."""

import pytest

from chats import picture, user
from hybrids import SMALL_IMAGES, hybrid
from rig import Rig
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.library import runnable_variants
from vlm_server.types.sampling import SamplingParams

SEEDED = SamplingParams(
    temperature=0.9, top_p=0.9, repetition_penalty=1.1, seed=7, logprobs=20, max_tokens=5
)
LONG = [user("Go on. " * 170)]  # longer than one split of the keys
CROWD = [LONG, *([user(picture(90, 60 * n), picture(200, 90), "Go on. " * n)] for n in (1, 2, 3))]


def check_threads(model, variant, **settings):
    def answers(threads):
        ops = CpuBackend(variant, threads)
        rig = Rig(model, ops, max_model_len=2048, enable_prefix_caching=False, **settings)
        alone = rig.answer(LONG, sampling=SEEDED)
        assert rig.chunks[-1].end > 512
        return alone, rig.answers(*CROWD, sampling=SEEDED)

    one = answers(1)
    for threads in 2, 7, 32:
        assert answers(threads) == one


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
def test_threads_change_no_bit(request, family, variant):
    check_threads(request.getfixturevalue(family), variant)


@pytest.mark.parametrize("bits", ["int4", pytest.param("int8", marks=pytest.mark.slow)])
def test_threads_change_no_bit_of_a_quantized_model(qwen, variant, bits):
    check_threads(qwen, variant, quantization=bits, kv_cache_dtype="fp8_e4m3")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recurrent", "experts", "two-way tail"])
@pytest.mark.parametrize("kernels", runnable_variants())
def test_threads_change_no_bit_of_states_windows_or_experts(tmp_path_factory, name, kernels):
    check_threads(hybrid(name, tmp_path_factory), kernels, **SMALL_IMAGES)
