"""Learned draft heads change no answer, and their drafts depend only on the tokens before them.

`make test-speculators` compares their logits with a reference.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gemma4_models
import trainium
from chats import ONE_IMAGE, TEXT, user
from checkpoints import write_qwen
from draft_heads import add_mtp, drafts_by_start, eagle3, mtp, write_eagle3
from gpu import open_gpu
from live import serving
from qwen3_5_models import FULL, LINEAR, write_qwen3_5
from rig import GREEDY, Rig, deploy
from vlm_server.engine.speculation import Draft, HeadProposer
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.runner.profiler import Profiler

LONG = replace(GREEDY, max_tokens=40)
SEEDED = replace(LONG, temperature=1.0, top_p=0.9, seed=7, repetition_penalty=1.2)
SCRIPT = [f"<{number}>" for number in range(22)]
SMALL = {"max_model_len": 512, "max_num_seqs": 8}


@pytest.fixture(scope="module", params=["eagle3", "mtp"])
def headed(request, qwen, tmp_path_factory):
    """A rig with a random head, and one without."""
    folder = tmp_path_factory.mktemp("head")
    if request.param == "eagle3":
        model, settings = qwen, eagle3(write_eagle3(folder, qwen))
    else:
        model, settings = add_mtp(write_qwen3_5(folder, moe=True)), mtp()
    return Rig(model, **SMALL, **settings), Rig(model, **SMALL)


@pytest.fixture(scope="module", params=["eagle3", "mtp"])
def always_right(request, tmp_path_factory):
    """A scripted model, and the settings for a head that knows the script."""
    folder = tmp_path_factory.mktemp("scripted")
    if request.param == "mtp":
        return add_mtp(write_qwen3_5(folder, script=SCRIPT), scripted=True), mtp()
    model = write_qwen(folder, script=SCRIPT)
    return model, eagle3(write_eagle3(folder / "head", model, nested=True, scripted=True))


@pytest.mark.parametrize("sampling", [LONG, SEEDED], ids=["greedy", "seeded"])
def test_answers_have_the_same_bits(headed, sampling):
    rig, plain = headed
    rig.restart(max_num_batched_tokens=50)
    chats = TEXT, ONE_IMAGE, [user("Hi")]
    assert rig.answers(*chats, sampling=sampling) == plain.answers(*chats, sampling=sampling)
    assert rig.engine.scheduler.totals["draft_tokens"] > 100


def test_a_crowd_that_fills_the_context_and_the_pools_gets_the_same_bits(headed):
    rig, plain = headed
    limits, chats = rig.deployment.limits, [[user(f"Count to {n}")] for n in range(6)]
    length = len(rig.prompts.build(chats[0]).token_ids)
    sampling = replace(SEEDED, max_tokens=5 * limits.page_size - length, prompt_logprobs=1)
    groups = tuple(group._replace(num_pages=9) for group in limits.cache_groups)
    rig.restart(max_model_len=5 * limits.page_size, cache_groups=groups)
    assert rig.answers(*chats, sampling=sampling) == plain.answers(*chats, sampling=sampling)
    assert rig.engine.scheduler.totals["preemptions"] > 0
    assert rig.engine.scheduler.totals["draft_tokens"] > 0


def test_drafts_are_the_same_chunked_cached_and_preempted(headed):
    rig, _ = headed
    rig.restart()
    expected = drafts_by_start(rig, ONE_IMAGE, LONG)
    assert len({tuple(drafts) for drafts in expected.values()}) > 10

    assert drafts_by_start(rig, ONE_IMAGE, LONG) == expected
    assert rig.chunks[0].start > 0
    rig.restart(max_num_batched_tokens=7)
    assert drafts_by_start(rig, ONE_IMAGE, LONG) == expected

    rig.restart(prefix_caching=False)
    step, scheduler = rig.engine.step, rig.engine.scheduler

    def preempting_step():
        for request_id in list(scheduler.running) if len(rig.plans) == 9 else ():
            scheduler.pause(request_id)
            scheduler.resume(request_id)
        return step()

    rig.engine.step = preempting_step
    found = drafts_by_start(rig, ONE_IMAGE, LONG)
    assert sum(chunk.start == 0 for chunk in rig.chunks) == 2
    assert found.items() <= expected.items()
    assert len(found) >= len(expected) - 1


def test_drafts_are_the_same_after_accepted_tokens_and_in_a_crowd(headed, monkeypatch):
    """A random head is never right, so other drafts are verified in place of its own."""
    rig, _ = headed
    chats, drafted = (ONE_IMAGE, TEXT), []
    monkeypatch.setattr(
        HeadProposer, "record", lambda _, tokens, length: drafted.append((length, *tokens))
    )
    rig.restart()
    longer = replace(LONG, max_tokens=LONG.max_tokens + 4)  # drafts get shorter towards the end
    answers = [rig.answer(chat, sampling=longer)[: LONG.max_tokens] for chat in chats]
    expected = {each for each in drafted if len(each) == 4}
    prompts = (rig.prompts.build(chat).token_ids.tolist() for chat in chats)
    known = [p + [each.token_id for each in a] for p, a in zip(prompts, answers, strict=True)]

    def partly_right(_, tokens, max_drafts):
        whole = next(each for each in known if each[: len(tokens)] == tokens.tolist())
        right = whole[len(tokens) :][: len(tokens) // 2 % 4]
        return Draft([*right, 0, 0, 0][:max_drafts])

    monkeypatch.setattr(HeadProposer, "propose", partly_right)
    drafted.clear()
    rig.restart()
    assert rig.answers(*chats, sampling=LONG) == answers
    totals, found = rig.engine.scheduler.totals, {each for each in drafted if len(each) == 4}
    assert 20 < totals["accepted_tokens"] < totals["draft_tokens"]
    assert len(found) > 15
    assert found <= expected


def test_a_page_is_not_shared_with_a_prompt_that_goes_on_differently(headed):
    """The head's keys at a page's last token depend on the token after it."""
    rig, _ = headed
    page_size, hits = rig.deployment.limits.page_size, set()
    for length in range(page_size, 2 * page_size):
        rig.restart()
        first, second = ([user("~" * length + ending)] for ending in "12")
        rig.answer(first, sampling=replace(GREEDY, max_tokens=1))
        rig.answer(second, sampling=replace(GREEDY, max_tokens=1))
        ids = [rig.prompts.build(chat).token_ids for chat in (first, second)]
        shared = (ids[0] != ids[1]).argmax()
        assert rig.chunks[0].start < shared
        hits.add(rig.chunks[0].start)
    assert max(hits) >= page_size


def test_a_head_that_is_right_gives_four_tokens_a_step(always_right):
    model, settings = always_right
    rig = Rig(model, **SMALL, **settings)
    sampling = replace(GREEDY, max_tokens=21)
    answers = rig.answers(ONE_IMAGE, TEXT, sampling=sampling)
    assert answers == Rig(model, **SMALL).answers(ONE_IMAGE, TEXT, sampling=sampling)
    totals = rig.engine.scheduler.totals
    assert totals["accepted_tokens"] == totals["draft_tokens"] == 2 * 15
    assert sum(chunk.is_decode for chunk in rig.chunks) == 2 * 5


def test_torchs_profiler_counts_the_heads_ops_as_the_draft_graphs(qwen, tmp_path):
    capture = {"torch_profiler_dir": str(tmp_path), "phase": "decode"}
    settings = eagle3(write_eagle3(tmp_path / "head", qwen))
    rig = Rig(qwen, dtype="float32", profiler_config=capture, **SMALL, **settings)
    profiler = rig.runner = Profiler(rig.runner, rig.deployment)
    profiler.switch(on=True)
    rig.answer(TEXT, sampling=replace(GREEDY, max_tokens=2))
    events = json.loads(Path(profiler.switch(on=False).trace).read_text())["traceEvents"]
    graphs = {event["args"]["graph"] for event in events if event.get("cat") == "op"}
    assert graphs == {"decode", "head", "draft"}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--tensor-parallel-size", 2), ("--quantization", "int4")])
def test_a_server_accepts_all_drafts_of_a_head_that_is_right(always_right, flags):
    model, settings = always_right
    config = json.dumps(settings["speculative_config"])
    with serving(model, "--max-model-len", 512, "--speculative-config", config, *flags) as server:
        assert server.text(ONE_IMAGE, max_tokens=21, temperature=0) == "".join(SCRIPT[:21])
        server.wait_until_idle()
        for name in "draft", "accepted":
            assert server.metric(f"vllm:spec_decode_num_{name}_tokens_total") == 15


@pytest.mark.slow
def test_gemma4_with_sliding_windows(tmp_path):
    model = gemma4_models.write_gemma4(tmp_path, "dense")
    rig = Rig(model, **eagle3(write_eagle3(tmp_path / "head", model)))
    chats = TEXT, ONE_IMAGE
    assert rig.answers(*chats, sampling=SEEDED) == Rig(model).answers(*chats, sampling=SEEDED)
    assert rig.engine.scheduler.totals["draft_tokens"] > 100


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # kernels leave padding rows unwritten
@pytest.mark.parametrize("method", ["eagle3", "mtp"])
@pytest.mark.parametrize("device", ["cuda", "neuron"])
def test_accelerators_draft_as_the_reference_does(tmp_path, monkeypatch, device, method):
    text = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = add_mtp(write_qwen3_5(tmp_path, text=text, text_only=True))
    settings = mtp(2)
    if method == "eagle3":
        layers = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        settings = eagle3(
            write_eagle3(tmp_path / "head", model, layer={"head_dim": 64}, **layers), 2
        )
    settings |= {"max_model_len": 128, "prefill_buckets": [32], "decode_buckets": [3]}
    settings |= {"dtype": "float32", "max_num_seqs": 1}
    reference = Rig(model, **settings)
    if device == "cuda":
        rig = Rig(model, CudaBackend(torch.float32, open_gpu(monkeypatch), list), **settings)
    else:
        trainium.use_fake_sdk(monkeypatch)
        settings["device"] = "neuron"
        rig = Rig(model, trainium.backends(deploy(model, **settings))[0], **settings)
    request = [user("This prompt takes two chunks.")], replace(GREEDY, max_tokens=5)
    assert drafts_by_start(rig, *request) == drafts_by_start(reference, *request) != {}
