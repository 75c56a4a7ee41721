"""A second chat format, from another package, on a live server. Its tags are special tokens."""

import json
import os
from pathlib import Path

import openai
import pytest

import checkpoints
from chats import TEXT
from live import serving
from tools import RESET, ZOOM
from vlm_server.chat_formats.base import load_chat_format
from vlm_server.types.errors import StartError

TAGS = ["[NOTE]", "[/NOTE]", "[CALL]", "[/CALL]", "[S]", "[/S]"]
# Each piece is one token. Qwen's tags and a lone bracket are plain text in this format.
SCRIPT = [
    *("[NOTE]", "scratch\n", "Hm, </think> [", "[/NOTE]", "So <tool_call> [C", "[CALL]"),
    *("label(text=", "[S]", "a, b)", "[/S]", ", code=7, count=7)", "[/CALL]"),
    " [CALL]reset()[/CALL]",
]
REASONING, CONTENT = "Hm, </think> [", "So <tool_call> [C"
CALLS = [("label", {"text": "a, b)", "code": "7", "count": 7}), ("reset", {})]
STRING, DIGIT = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 9}


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


TOOLS = [tool("label", text=STRING, code=STRING, count=DIGIT), RESET]


@pytest.fixture(scope="module")
def bracket(tmp_path_factory):
    folder = checkpoints.write_qwen(tmp_path_factory.mktemp("bracket"), script=SCRIPT)
    checkpoints.edited(folder, "config.json", {"model_type": "bracket"})
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    tokens = [token | {"special": token["special"] or token["content"] in TAGS} for token in tokens]
    checkpoints.edited(folder, "tokenizer.json", {"added_tokens": tokens})
    template = folder / "chat_template.jinja"
    source = template.read_text().replace("<tool_call>", "[CALL]")
    opening = "{% if opening %}[NOTE]{{ opening }}{% endif %}{% if closed %}[/NOTE]\n{% endif %}"
    template.write_text(source.replace("</tool_call>", "[/CALL]") + opening)

    package = tmp_path_factory.mktemp("site") / "bracket-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: bracket\nVersion: 1.0\n")
    entry_point = "[vlm_server.families]\nbracket = bracket_family:describe\n"
    (package / "entry_points.txt").write_text(entry_point)
    paths = filter(None, [os.environ.get("PYTHONPATH"), package.parent, Path(__file__).parent])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    with serving(folder, "--max-model-len", 2048, env=environment) as server:
        yield server


def ask(server, **options):
    return server.chat(TEXT, **{"max_tokens": 99} | options).choices[0]


def calls(choice):
    found = choice.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in found]


def test_reasoning_content_and_calls_are_parsed(bracket):
    choice = ask(bracket, tools=TOOLS)
    assert (choice.message.reasoning, choice.message.content) == (REASONING, CONTENT)
    assert (calls(choice), choice.finish_reason) == (CALLS, "tool_calls")


def test_arguments_stream_before_the_call_ends(bracket):
    chunks = bracket.chat(TEXT, tools=TOOLS, max_tokens=99, stream=True, logprobs=True)
    sent_with, waiting = {}, []
    for choice in (chunk.choices[0] for chunk in chunks):
        waiting += [call.function for call in choice.delta.tool_calls or ()]
        if choice.logprobs:
            token = choice.logprobs.content[0].token
            sent_with[token], waiting = "".join(f.name or f.arguments for f in waiting), []
    assert sent_with["label(text="] == "label"
    assert sent_with[", code=7, count=7)"] == '{"text": "a, b)", "code": "7", "count": 7'
    assert sent_with["[/CALL]"] == "}"


def test_a_call_that_does_not_parse_is_content(bracket):
    choice = ask(bracket, tools=[RESET])
    assert choice.message.content == "".join(SCRIPT[4:-1])
    assert calls(choice) == [("reset", {})]


def test_without_tools_the_call_tags_are_skipped_like_other_special_tokens(bracket):
    content = ask(bracket, max_tokens=9).message.content
    assert content == CONTENT + "label(text=a, b)"


def test_the_template_may_open_or_close_the_reasoning(bracket):
    variables = {"opening": "scratch\n"}
    opened = ask(bracket, max_tokens=3, extra_body={"chat_template_kwargs": variables}).message
    assert (opened.reasoning, opened.content) == (REASONING, CONTENT)
    variables |= {"closed": True}
    closed = ask(bracket, max_tokens=3, extra_body={"chat_template_kwargs": variables}).message
    assert closed.to_dict() == {"role": "assistant", "content": "scratch\n" + REASONING}


def test_the_reasoning_keeps_to_its_budget_and_a_grammar_follows(bracket):
    """The label is not reasoning, so it does not count."""
    options = {"thinking_token_budget": 0, "structured_outputs": {"choice": ["left", "right"]}}
    choice = ask(bracket, logprobs=True, extra_body=options)
    assert [row.token for row in choice.logprobs.content[:3]] == ["[NOTE]", "scratch\n", "[/NOTE]"]
    assert choice.message.content in ("left", "right")


@pytest.mark.parametrize("seed", range(3))
def test_the_formats_grammar_enforces_a_named_call(bracket, seed):
    tools = [tool("note", text=STRING, count=DIGIT), ZOOM]
    named = {"type": "function", "function": {"name": "note"}}
    choice = ask(bracket, tools=tools, tool_choice=named, temperature=1, seed=seed)
    ((name, arguments),) = calls(choice)
    assert (name, choice.message.reasoning, choice.message.content) == ("note", REASONING, None)
    assert 1 <= len(arguments["text"]) <= 4
    assert arguments["count"] in range(1, 10)


def test_a_strict_tool_is_enforced_once_the_model_opens_a_call(bracket):
    only_four = {"type": "integer", "const": 4}
    choice = ask(bracket, tools=[tool("pay", True, sum=only_four)], parallel_tool_calls=False)
    assert (choice.message.content, calls(choice)) == (CONTENT, [("pay", {"sum": 4})])
    with pytest.raises(openai.BadRequestError, match="nested argument"):
        ask(bracket, tools=[tool("pay", True, sums={"type": "array"})])


def test_tool_choice_none_bans_the_formats_opening_tag(bracket):
    choice = ask(bracket, tools=TOOLS, tool_choice="none", max_tokens=6, logprobs=True)
    tokens = [row.token for row in choice.logprobs.content]
    assert tokens[:5] == SCRIPT[:5]
    assert tokens[5] != "[CALL]"


@pytest.mark.parametrize(
    ("path", "cause"), [("no_such_module:FORMAT", "does not load"), ("json:loads", "is not a")]
)
def test_a_wrong_import_path_is_named(path, cause):
    with pytest.raises(StartError, match=f"'{path}' {cause}"):
        load_chat_format(path)
