import pytest
from tokenizers import Tokenizer

from vlm_server.output.vocabulary import Vocabulary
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
    book = RuleBook("<think> <tool_call>", Vocabulary(tokenizer), [])
    sampling = SamplingParams(structured_outputs=wanted)
    rules = book.for_chat(tokenizer.encode("Hi<think>").ids, sampling, tools, "")
    assert rules.form.thought == thought
