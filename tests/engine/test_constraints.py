from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

from llguidance import LLMatcher

from toy_model import ToyModel, expected_answer, make_request, toy_limits
from vlm_server.engine.constraints import Constraints
from vlm_server.engine.masks import GrammarCompiler, Mask, tokenizer_definition
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.types.request import ReasoningSpec


def test_the_grammar_also_begins_after_a_closing_tag_in_ordinary_tokens(qwen_thinking):
    tokenizer = load_tokenizer(Checkpoint(qwen_thinking))
    opening, closing, end = map(tokenizer.token_to_id, ["<think>", "</think>", "<|im_end|>"])
    grammars = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [end])
    grammar = grammars.compile(LLMatcher.grammar_from_regex("yes"))
    constraints = Constraints(
        ReasoningSpec(True, opening, closing, b"</think>", None, None), grammar
    )
    for character in "so</think>":
        assert constraints.token_bitmask() is None
        constraints.accept(tokenizer.token_to_id(character))
    assert constraints.token_bitmask() is not None


def test_a_trigger_in_ordinary_tokens_starts_the_grammar_each_time(qwen):
    tokenizer = load_tokenizer(Checkpoint(qwen))
    grammars = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [0])
    constraints = Constraints(
        None, grammars.compile(LLMatcher.grammar_from_regex("[0-9]{2}")), b"<n>"
    )
    text, constrained = "a1<n>23b<n>45<n>67c", ""
    for character in text:
        is_masked = constraints.token_bitmask() is not None
        assert constraints.accept(tokenizer.token_to_id(character)) == is_masked
        constrained += character * is_masked
    assert (constrained, constraints.failed) == ("234567", False)


def test_others_go_on_while_a_mask_is_late():
    late = Future()
    grammar = SimpleNamespace(mask_after=lambda *_, **__: late, is_slow=True)
    engine = ToyModel(
        toy_limits(
            max_model_len=64, max_num_seqs=8, max_num_batched_tokens=8, page_size=4, num_pages=33
        )
    ).engine()
    slow, free = make_request(0, [1, 2], 1), make_request(1, [2, 3], 5)
    engine.scheduler.add(replace(slow, grammar="slow"), grammar)
    engine.scheduler.add(free)
    outputs = [output for _ in range(8) for output in engine.step()]
    assert [output.sampled.token_id for output in outputs] == expected_answer(free)
    late.set_result(Mask(b"\xff" * 64))
    assert [output.request_id for output in engine.step()] == [0]


def test_a_token_that_the_model_lacks_does_not_turn_grammars_off(qwen):
    tokenizer = load_tokenizer(Checkpoint(qwen))
    vocab_size = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["[PAD]"])
    grammars = GrammarCompiler(tokenizer_definition(tokenizer, vocab_size), vocab_size, [0])
    assert Constraints(None, grammars.compile(LLMatcher.grammar_from_regex("yes"))).token_bitmask()
