"""What must hold on the device that VLM_SERVER_DEVICE names. check.py runs it."""

import json
import os
from dataclasses import replace

import pytest

import oracle
from chats import CHATS, picture, user
from checkpoints import write_small_8b
from rig import GREEDY, kv_bytes
from vlm_server import LLM, SamplingParams
from vlm_server.settings.hardware import gpus

DEVICE = os.environ["VLM_SERVER_DEVICE"]
RANKS = len(gpus()) if DEVICE == "cuda" else 4  # a Trainium2 chip has four logical cores
TOLERANCES = {"bfloat16": 0.12, "float32": 2e-4}
FEW_GRAPHS = {
    "max_model_len": 512,
    "vision_buckets": [1024],
    "prefill_buckets": [128],
    "decode_buckets": [1, 8],
}
CROWD = [*CHATS.values(), *([user(picture(90 + 40 * n, 120, n), "Well? " * n)] for n in range(7))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_small_8b(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="class")
def llm(model):
    """An engine whose KV cache is so small that concurrent requests are preempted."""
    with LLM(model, kv_cache_memory_bytes=kv_bytes(model, 512), **FEW_GRAPHS) as one:
        yield one


def check(llm, model, chats, dtype="bfloat16", sampling=GREEDY):
    outputs = llm.chat(chats, sampling, use_tqdm=False)
    pairs = zip(chats, map(oracle.tokens_of, outputs), strict=True)
    gap = max(oracle.gap(model, chat, answer) for chat, answer in pairs)
    print(f"Worst error in a log-probability: {gap:.2g} (at most {TOLERANCES[dtype]})")
    assert gap < TOLERANCES[dtype]
    return outputs


class TestOneEngine:
    """These tests share one engine, which ends with the class to free its device."""

    @pytest.mark.parametrize("name", CHATS)
    def test_parity_alone(self, llm, model, name):
        check(llm, model, [CHATS[name]])

    def test_batching_with_sampling_and_preemption(self, llm, model):
        sampling = replace(
            GREEDY, temperature=1, top_k=20, top_p=0.9, max_tokens=60, ignore_eos=True
        )
        for output in check(llm, model, CROWD, sampling=sampling):
            assert all(drawn in dict(best) for drawn, (_, *best) in oracle.tokens_of(output))

    def test_batching_with_a_cached_prefix(self, llm, model):
        check(llm, model, [CHATS["many images"]])
        assert check(llm, model, [CHATS["many images"], CHATS["text"]])[0].num_cached_tokens

    def test_batching_with_a_grammar_beside_a_bias(self, llm):
        choice = SamplingParams(structured_outputs={"json": {"enum": ["left", "right"]}})
        biased = SamplingParams(temperature=0, logit_bias={40: 100}, max_tokens=5)
        chosen, forced = llm.chat(CROWD[:2], [choice, biased], use_tqdm=False)
        assert json.loads(chosen.outputs[0].text) in ("left", "right")
        assert list(forced.outputs[0].token_ids) == [40] * 5


def test_parity_in_float32(model):
    with LLM(model, dtype="float32", kv_cache_memory_bytes=1 << 24, **FEW_GRAPHS) as llm:
        check(llm, model, list(CHATS.values()), "float32")


def test_parity_of_smolvlm(smolvlm):
    with LLM(smolvlm, **FEW_GRAPHS | {"max_model_len": 1024}) as llm:
        check(llm, smolvlm, list(CHATS.values()))


@pytest.mark.parametrize(("text", "vision"), [(2, 1), (1, 2), (4, 2)])
def test_tensor_parallel(model, text, vision):
    if max(text, vision) > RANKS:
        pytest.skip(f"it takes {max(text, vision)} GPUs, and there are {RANKS}")
    tp_sizes = {"tensor_parallel_size": text, "vision_tensor_parallel_size": vision}
    with LLM(model, **tp_sizes, **FEW_GRAPHS) as llm:
        check(llm, model, CROWD)
