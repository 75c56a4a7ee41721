import asyncio
from functools import partial

import pytest
from tokenizers import Tokenizer

from vlm_server.engine.masks import GrammarCompiler
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.rules import OutputRulesBuilder, ToolUse
from vlm_server.types.sampling import SamplingParams


@pytest.mark.parametrize(
    ("wanted", "tools", "reasoning"),
    [
        (None, None, "open"),
        ({"json_object": True}, None, "none"),
        (None, ToolUse({"zoom": None}, "required"), "none"),
    ],
)
def test_enforced_text_is_not_reasoning_where_the_tags_are_not_tokens(
    smolvlm, wanted, tools, reasoning
):
    tokenizer = Tokenizer.from_file(str(smolvlm / "tokenizer.json"))
    grammars = partial(GrammarCompiler, tokenizer.to_str(), tokenizer.get_vocab_size(), [0])
    book = OutputRulesBuilder("<think> <tool_call>", Vocabulary(tokenizer), [], grammars)
    sampling = SamplingParams(structured_outputs=wanted)
    rules = asyncio.run(
        book.for_chat(tokenizer.encode("Hi<think>").ids, sampling, tools, "", RequestBudget())
    )
    book.close()
    assert rules.form.reasoning == reasoning
