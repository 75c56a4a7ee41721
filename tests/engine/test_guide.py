from llguidance import LLMatcher

from vlm_server.engine.guide import Grammars, Guide
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.types.request import Thought


def test_the_grammar_also_begins_after_a_closing_tag_in_ordinary_tokens(qwen_thinking):
    tokenizer = load_tokenizer(Checkpoint(qwen_thinking))
    opening, closing, end = map(tokenizer.token_to_id, ["<think>", "</think>", "<|im_end|>"])
    grammars = Grammars(tokenizer.to_str(), tokenizer.get_vocab_size(), [end])
    grammar = grammars.compile(LLMatcher.grammar_from_regex("yes"))
    guide = Guide(Thought(True, opening, closing, None, None), grammar)
    for character in "so</think>":
        assert guide.allowed() is None
        guide.accept(tokenizer.token_to_id(character))
    assert guide.allowed() is not None
