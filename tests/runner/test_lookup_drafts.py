"""Drafts from a `DraftText` change no answer, on each kind of cache and of back end."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from adapters import write_adapter
from chats import ONE_IMAGE
from hybrids import SMALL_IMAGES, hybrid
from rig import Rig, deploy
from vlm_server.engine import scheduler
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.types.request import DraftText, ReasoningSpec, Request, TokenLimits
from vlm_server.types.sampling import SamplingParams

SEEDED = SamplingParams(temperature=0.9, top_p=0.9, seed=7, logprobs=5, frequency_penalty=0.3)
SCHEMA = {"type": "array", "items": {"enum": ["left", "right", 12345]}, "minItems": 30}


class OwnMemory(ReferenceBackend):
    def __init__(self):
        super().__init__(torch.float32)

    def place(self, host):
        return host.clone()

    def upload(self, placed, host):
        placed.copy_(host)


def answer(rig, text=None, grammars=None, sampling=SEEDED, adapter=0, **fields):
    prompt = replace(rig.prompts.build(ONE_IMAGE, adapter=adapter), draft_text=text)
    request = Request(0, prompt, sampling, 80, frozenset(), **fields)
    rig.engine.scheduler.add(request, grammars and grammars.compile(request.grammar))
    rig.plans.clear()
    outputs = []
    while rig.engine.scheduler.has_work:
        outputs += rig.engine.step()
    return outputs


def check(rig, **options):
    """Drafts from the answer itself, with every eleventh token wrong."""
    plain = answer(rig, **options)
    text = np.array([output.sampled.token_id for output in plain], np.int32)
    text[10::11] = 41
    drafted = answer(rig, DraftText(text, len(text)), **options)
    assert [output.sampled for output in drafted] == [output.sampled for output in plain]
    assert [each.is_constrained for each in drafted] == [each.is_constrained for each in plain]
    accepted, _ = drafted[-1].prediction_counts
    assert 25 < accepted <= len(plain) - len(rig.plans)
    return plain


@pytest.mark.parametrize("name", ["recurrent", "two-way tail"])
def test_states_and_windows_keep_the_bits(tmp_path_factory, name):
    check(Rig(hybrid(name, tmp_path_factory), max_model_len=320, **SMALL_IMAGES))


def test_an_adapter_keeps_the_bits(qwen, tmp_path):
    write_adapter(qwen, tmp_path)
    check(Rig(qwen, lora_modules=[f"a={tmp_path}"]), adapter=1)


@pytest.fixture(scope="module")
def rig(qwen_thinking):
    return Rig(qwen_thinking)


@pytest.mark.parametrize("budget", [None, 0, 17])
def test_a_grammar_and_a_reasoning_budget_keep_the_bits(rig, qwen_thinking, monkeypatch, budget):
    monkeypatch.setattr(scheduler, "MASK_WAIT_SECONDS", 5)
    tokenizer = load_tokenizer(Checkpoint(qwen_thinking))
    opening, closing, end = map(tokenizer.token_to_id, ["<think>", "</think>", "<|im_end|>"])
    grammars = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [end])
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(SCHEMA))
    spec = ReasoningSpec(True, opening, closing, b"</think>", None, budget)
    plain = check(
        rig, grammars=grammars, grammar=grammar, reasoning=None if budget is None else spec
    )
    assert [each.is_constrained for each in plain].index(True) == (
        0 if budget is None else budget + 1
    )


def test_a_grammar_that_starts_at_each_trigger_keeps_the_bits(rig, qwen_thinking, monkeypatch):
    monkeypatch.setattr(scheduler, "MASK_WAIT_SECONDS", 5)
    tokenizer = load_tokenizer(Checkpoint(qwen_thinking))
    grammars = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [0])
    sampling = replace(SEEDED, logit_bias={tokenizer.token_to_id("#"): 6}, frequency_penalty=0)
    grammar = LLMatcher.grammar_from_regex("[0-9]{9}")
    plain = check(rig, grammars=grammars, grammar=grammar, trigger=b"#", sampling=sampling)
    assert "".join("01"[each.is_constrained] for each in plain).count("01") > 1


def test_bad_words_keep_the_bits(rig):
    sampling = replace(SEEDED, logit_bias=dict.fromkeys(range(40, 60), 30))
    words = tuple((first, second) for first in range(40, 60) for second in range(40, 50))
    check(rig, sampling=sampling, token_limits=TokenLimits(None, words))


def test_a_device_keeps_its_cheap_graphs_and_runs_ahead_between_drafts(qwen):
    rig = Rig(
        qwen, OwnMemory(), async_scheduling=True, dtype="float32", max_num_seqs=8, max_model_len=512
    )
    check(rig, sampling=replace(SEEDED, logprobs=None))
    graphs = rig.runner.text._decode.values()
    assert {buffers.inputs.packed.unpack()[0].paged[0].max_query_len for buffers, _ in graphs} == {
        1
    }
    assert any(chunk.source_chunk == 0 for chunk in rig.chunks)


@pytest.mark.parametrize(
    ("settings", "drafts", "verify"),
    [
        ({}, 15, ()),
        ({"max_num_seqs": 1}, 0, ()),
        ({"dtype": "float32", "max_num_seqs": 4}, 3, (2, 4)),
        ({"dtype": "float32", "speculative_config": {"num_speculative_tokens": 2}}, 2, ()),
    ],
    ids=str,
)
def test_verify_graphs_exist_only_where_drafts_would_slow_the_others(
    qwen, settings, drafts, verify
):
    deployment = deploy(qwen, **settings)
    assert (deployment.limits.max_draft_tokens, deployment.buckets.verify) == (drafts, verify)
