import asyncio
from functools import partial

import pytest
from tokenizers import Tokenizer

from vlm_server.engine.masks import Grammars
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt.claim import Claim
from vlm_server.prompt.rules import RuleBook, ToolUse
from vlm_server.types.sampling import SamplingParams


@pytest.mark.parametrize(
    ("wanted", "tools", "thought"),
    [
        (None, None, "open"),
        ({"json_object": True}, None, "none"),
        (None, ToolUse({"zoom": None}, "required"), "none"),
    ],
)
def test_enforced_text_is_no_thought_where_the_tags_are_not_tokens(smolvlm, wanted, tools, thought):
    tokenizer = Tokenizer.from_file(str(smolvlm / "tokenizer.json"))
    grammars = partial(Grammars, tokenizer.to_str(), tokenizer.get_vocab_size(), [0])
    book = RuleBook("<think> <tool_call>", Vocabulary(tokenizer), [], grammars)
    sampling = SamplingParams(structured_outputs=wanted)
    rules = asyncio.run(
        book.for_chat(tokenizer.encode("Hi<think>").ids, sampling, tools, "", Claim())
    )
    book.close()
    assert rules.form.thought == thought
