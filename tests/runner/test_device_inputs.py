"""A step on a device with its own memory: packed inputs, and penalties that stay there."""

from dataclasses import replace

import pytest
import torch

import oracle
from chats import ONE_IMAGE, TEXT, user
from rig import Rig
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify.taps import KEY_COUNTS, TappedBackend
from vlm_server.types.request import Request, TokenLimits
from vlm_server.types.sampling import SamplingParams

SETTINGS = {"dtype": "float32", "max_num_seqs": 3, "max_model_len": 256}
DRAFTS = {"speculative_config": {"num_speculative_tokens": 2, "prompt_lookup_min": 1}}
CHATS = [TEXT, ONE_IMAGE, [user("a b a b a b a b")], [user("Hi")], TEXT]
ODD_TOKENS = b"\xaa" * 46
RULES = [
    {"presence_penalty": -1, "frequency_penalty": 0.3},
    {"temperature": 1, "top_k": 5, "seed": 1, "limits": TokenLimits(ODD_TOKENS, ((3,),))},
    {"logit_bias": {40: 30, 41: 30}, "frequency_penalty": 0.7},
    {"repetition_penalty": 3, "min_tokens": 9, "logit_bias": {7: 100}},
    {"temperature": 0.8, "top_p": 0.9, "seed": 2, "repetition_penalty": 0.5},
]


class OwnMemory(ReferenceBackend):
    def __init__(self):
        super().__init__(torch.float32)
        self.uploads, self.top_ks = [], set()

    def place(self, host):
        return host.clone()

    def upload(self, placed, host):
        self.uploads.append(host.numel())
        placed.copy_(host)

    def sample(self, logits, sampling):
        self.top_ks.add(sampling.max_top_k)
        return super().sample(logits, sampling)


def add(rig, number, chat, max_tokens, limits=None, **rule):
    params = SamplingParams(**{"temperature": 0, "max_tokens": max_tokens} | rule)
    stops = frozenset({7} if params.min_tokens else ())
    prompt = rig.prompts.build(chat)
    rig.engine.scheduler.add(
        Request(number, prompt, params, max_tokens, stops, token_limits=limits)
    )


def answers(rig):
    """Runs more requests than there are slots, and pauses one of them for a while."""
    scheduler, tokens = rig.engine.scheduler, [[] for _ in CHATS]
    for number, (chat, rule) in enumerate(zip(CHATS, RULES, strict=True)):
        add(rig, number, chat, 20 + 3 * number, **rule)
    while scheduler.has_work or scheduler.paused:
        for output in rig.engine.step():
            tokens[output.request_id].append(output.sampled.token_id)
        if len(rig.plans) in (5, 6):
            scheduler.pause(0)
        elif len(rig.plans) > 25 or not scheduler.has_work:
            scheduler.resume(0)
    return tokens


@pytest.fixture(scope="module")
def right(qwen):
    return answers(Rig(qwen, **SETTINGS))


@pytest.mark.parametrize("make_ops", [OwnMemory, lambda: None], ids=["device", "host"])
def test_penalties_give_the_same_answers_while_running_ahead(qwen, right, make_ops):
    rig = Rig(qwen, make_ops(), async_scheduling=True, **SETTINGS)
    assert answers(rig) == right
    assert right[3].index(7) == 9
    assert all(token_id % 2 for token_id in right[1])
    ahead = {chunk.request_id for chunk in rig.chunks if chunk.source_chunk is not None}
    assert ahead == set(range(len(CHATS)))


def outputs_of(rig):
    outputs = []
    while rig.engine.scheduler.has_work:
        outputs += rig.engine.step()
    return outputs


@pytest.mark.parametrize("settings", [{"async_scheduling": True}, DRAFTS], ids=["async", "drafts"])
def test_a_bad_word_of_several_tokens_is_never_completed(qwen, settings):
    rig = Rig(qwen, OwnMemory(), **SETTINGS | settings)
    add(rig, 0, TEXT, 9, TokenLimits(None, ((40, 40, 40),)), logit_bias={40: 100, 41: 50})
    assert [output.sampled.token_id for output in outputs_of(rig)] == [40, 40, 41] * 3


@pytest.mark.parametrize("make_ops", [OwnMemory, lambda: None], ids=["device", "host"])
def test_prompt_logprobs_agree_in_chunks_beside_a_decode_with_a_warm_cache(qwen, make_ops):
    rig = Rig(qwen, make_ops(), async_scheduling=True, max_num_batched_tokens=13, **SETTINGS)
    rig.answer(ONE_IMAGE)
    add(rig, 1, ONE_IMAGE, 30, **RULES[0])
    add(rig, 2, ONE_IMAGE, 1, prompt_logprobs=3)
    outputs = outputs_of(rig)
    assert outputs[0].cached_tokens > 0
    (scored,) = (output.prompt_logprobs for output in outputs if output.request_id == 2)
    given = oracle.inputs(qwen, ONE_IMAGE)
    with torch.no_grad():
        logprobs = oracle.model(qwen)(**given).logits[0, :-1].log_softmax(-1)
    right = torch.cat([logprobs.gather(1, given["input_ids"].T[1:]), logprobs.topk(3).values], 1)
    ours = torch.tensor([[value for _, value in token.logprobs] for token in scored])
    torch.testing.assert_close(ours, right, rtol=0, atol=2e-4)
    assert sum(chunk.request_id == 2 for chunk in rig.chunks) > 2


def test_verify_reads_the_key_counts_of_a_packed_batch(qwen):
    rig = Rig(qwen, ops := TappedBackend(OwnMemory()), **SETTINGS)
    rig.answer(TEXT)
    counts = torch.cat([x for name, x in ops.recorded if name == KEY_COUNTS.format(0)])
    assert counts.flatten().tolist() == list(range(1, rig.chunks[-1].end + 1))


def test_draft_tokens_count_only_once_accepted(qwen, right):
    rig = Rig(qwen, OwnMemory(), **SETTINGS | DRAFTS | {"max_num_seqs": 12})
    assert answers(rig) == right
    totals = rig.engine.scheduler.totals
    assert 0 < totals["accepted_tokens"] < totals["draft_tokens"]


@pytest.mark.parametrize(("rule", "count"), [({}, 1), (RULES[3], 2)])
def test_a_decode_step_makes_one_upload_and_penalties_a_small_second(qwen, rule, count):
    rig = Rig(qwen, ops := OwnMemory(), async_scheduling=True, **SETTINGS)
    add(rig, 0, TEXT, 20, **rule)
    for _ in range(2):  # the prompt, and the step that starts to run ahead
        rig.engine.step()
    ops.uploads.clear()
    for _ in range(5):
        rig.engine.step()
    assert len(ops.uploads) == 5 * count
    assert max(ops.uploads) < rig.deployment.architecture.decoder.vocab_size


@pytest.mark.parametrize(
    ("rule", "max_top_k"),
    [
        ({"temperature": 0, "top_p": 0.5}, 8),
        ({"top_k": 8, "top_p": 0.9}, 8),
        ({}, 8),
        ({"top_k": 9}, None),
        ({"top_p": 0.9}, None),
    ],
    ids=str,
)
def test_the_cheap_head_runs_only_where_it_is_exact(qwen, monkeypatch, rule, max_top_k):
    monkeypatch.setattr(Deployment, "small_top_k", 8)
    rig = Rig(qwen, ops := OwnMemory(), **SETTINGS)
    rig.answer(TEXT, sampling=replace(SamplingParams(max_tokens=2), **rule))
    assert ops.top_ks == {max_top_k}
