import asyncio
from functools import partial

import pytest
from tokenizers import Tokenizer

from vlm_server.chat_formats.qwen import FORMAT
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.output_rules import OutputRulesBuilder, ToolUse
from vlm_server.types.sampling import SamplingParams


def reasoning_after(folder, prompt, wanted=None, tools=None):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    grammars = partial(GrammarCompiler, tokenizer.to_str(), tokenizer.get_vocab_size(), [0])
    builder = OutputRulesBuilder(
        FORMAT,
        "<think> <tool_call>",
        Vocabulary(tokenizer),
        lambda text: tokenizer.encode(text).ids,
        grammars,
    )
    sampling = SamplingParams(structured_outputs=wanted)
    rules = asyncio.run(
        builder.for_chat(
            tokenizer.encode(prompt).ids, sampling, tools, "", RequestBudget.unlimited()
        )
    )
    builder.close()
    return rules.parser_options.reasoning


@pytest.mark.parametrize(
    ("wanted", "tools", "is_parsed"),
    [
        (None, None, True),
        ({"json_object": True}, None, False),
        (None, ToolUse({"zoom": None}, "required"), False),
    ],
)
def test_enforced_text_is_not_reasoning_where_the_tags_are_not_tokens(
    smolvlm, wanted, tools, is_parsed
):
    reasoning = reasoning_after(smolvlm, "Hi<think>", wanted, tools)
    assert reasoning == ((FORMAT.reasoning, True) if is_parsed else None)


@pytest.mark.parametrize(("message", "is_open"), [("<think>\nSo", True), ("Use <think>", False)])
def test_a_continued_message_may_open_reasoning_after_empty_reasoning(smolvlm, message, is_open):
    reasoning = reasoning_after(smolvlm, f"<think>\n\n</think>\n\n{message}")
    assert reasoning == ((FORMAT.reasoning, True) if is_open else None)
