import json
import shutil

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from chats import ONE_IMAGE, TEXT
from checkpoints import QWEN_TEMPLATE, edited
from live import serving
from tools import RESET, SCRIPT, SHAPE, ZOOM

BOTH = {"tools": [ZOOM, RESET], "max_tokens": 400}


def calls(choice):
    return [
        (c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()
    ]


def test_reasoning_content_and_two_calls(scripted):
    reply = scripted.chat(ONE_IMAGE, logprobs=True, **BOTH)
    (choice,) = ChatCompletion.model_validate(reply.to_dict()).choices
    assert choice.message.reasoning == choice.message.reasoning_content == "Let me look."
    assert (choice.message.content, choice.finish_reason) == ("One moment.", "tool_calls")
    assert calls(choice) == [("zoom", {"factor": 2}), ("reset", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
    assert [bytes(row.bytes).decode() for row in choice.logprobs.content] == [*SCRIPT, "<|im_end|>"]


@pytest.mark.parametrize("max_tokens", range(1, len(SCRIPT) + 2))
def test_the_stream_equals_the_whole_wherever_it_ends(scripted, max_tokens):
    options = BOTH | {"max_tokens": max_tokens}
    whole = scripted.chat(TEXT, **options).choices[0]
    chunks = [
        ChatCompletionChunk.model_validate(c.to_dict())
        for c in scripted.chat(TEXT, stream=True, **options)
    ]
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    for name in "content", "reasoning", "reasoning_content":
        assert "".join(d.get(name, "") for d in deltas) == (whole.message.to_dict().get(name) or "")
    parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
    streamed = [
        tuple(
            "".join(p["function"].get(key, "") for p in parts if p["index"] == index)
            for key in ("name", "arguments")
        )
        for index in sorted({part["index"] for part in parts})
    ]
    assert streamed == [
        (c.function.name, c.function.arguments) for c in whole.message.tool_calls or ()
    ]
    assert whole.finish_reason == ("length" if max_tokens <= len(SCRIPT) else "tool_calls")
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [
        whole.finish_reason
    ]


def test_an_answer_cut_off_in_reasoning_has_no_content(scripted):
    message = scripted.chat(TEXT, max_tokens=2).choices[0].message
    assert (message.reasoning, message.content) == ("Let me look.", None)


def test_without_tools_a_call_is_text_and_reasoning_can_be_hidden(scripted):
    message = (
        scripted.chat(TEXT, max_tokens=99, extra_body={"include_reasoning": False})
        .choices[0]
        .message
    )
    assert message.to_dict() == {
        "role": "assistant",
        "content": "".join(SCRIPT).partition("\n\n")[2],
    }


def test_one_call_or_none(scripted):
    one = scripted.chat(TEXT, parallel_tool_calls=False, **BOTH).choices[0]
    assert (calls(one), one.finish_reason) == ([("zoom", {"factor": 2})], "tool_calls")
    cut = scripted.chat(TEXT, parallel_tool_calls=False, tools=[ZOOM], max_tokens=8).choices[0]
    assert (calls(cut), cut.finish_reason) == (calls(one), "length")
    none = scripted.chat(TEXT, tool_choice="none", tools=[ZOOM], max_tokens=5).choices[0]
    assert (calls(none), "<tool_call>" in none.message.content) == ([], False)


@pytest.mark.parametrize("seed", range(4))
def test_random_weights_are_made_to_call(server, seed):
    options = BOTH | {"temperature": 1, "seed": seed}
    required = server.chat(TEXT, tool_choice="required", **options).choices[0]
    assert required.message.tool_calls
    assert required.message.content is None
    named = {"type": "function", "function": {"name": "zoom"}}
    ((name, arguments),) = calls(server.chat(TEXT, tool_choice=named, **options).choices[0])
    assert (name, arguments["factor"] in range(1, 10)) == ("zoom", True)


def test_tools_beside_a_schema_give_a_call_or_the_schema(server):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SHAPE}}
    options = BOTH | {"temperature": 2, "seed": 0, "n": 24, "parallel_tool_calls": False}
    choices = server.chat(TEXT, response_format=form, **options).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    assert all(calls(choice) or json.loads(choice.message.content)["factor"] for choice in choices)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"thinking_token_budget": 7}, 7),
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "minimal"}, 256),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 0),
    ],
)
def test_reasoning_keeps_to_its_budget_and_the_grammar_follows(thinker, options, tokens):
    shape = {"structured_outputs": {"choice": ["left", "right"]}}
    reply = thinker.chat(TEXT, max_tokens=400, extra_body=options | shape)
    assert reply.usage.completion_tokens_details.reasoning_tokens == tokens + 1
    assert reply.choices[0].message.content in ("left", "right")


def test_a_model_that_opens_reasoning(qwen3):
    with serving(qwen3) as server:
        (opening,) = server.post("/tokenize", prompt="<think>")["tokens"]
        options = {"thinking_token_budget": 3, "structured_outputs": {"regex": "[ab]{5}"}}
        message = (
            server.chat(TEXT, logit_bias={opening: 100}, max_tokens=40, extra_body=options)
            .choices[0]
            .message
        )
        assert message.reasoning == "<think>" * 3
        assert len(message.content.strip("ab")) == 0 < len(message.content)
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        assert server.text(TEXT, logit_bias={opening: 100}, extra_body=off) == "<think>" * 8


def test_a_template_without_tools_or_reasoning_refuses_tools_by_name(qwen, tmp_path):
    """Like Qwen2.5-VL: the tokenizer has the tags, and its own template has tools."""
    folder = shutil.copytree(qwen, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    edited(folder, "tokenizer_config.json", {"chat_template": QWEN_TEMPLATE})
    plain = "{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}"
    edited(folder, "chat_template.json", {"chat_template": plain})
    named = {"type": "function", "function": {"name": "zoom"}}
    with serving(folder) as server:
        for choice in "auto", "required", named:
            with pytest.raises(openai.BadRequestError, match="has no tool calls") as refusal:
                server.chat(TEXT, tool_choice=choice, stream=True, **BOTH)
            assert refusal.value.param == "tools"
        (opening,) = server.post("/tokenize", prompt="<think>")["tokens"]
        assert server.text(TEXT, logit_bias={opening: 100}) == "<think>" * 8


def tool_of(name, field, strict=False):
    schema = {"properties": {"x": field}, "required": ["x"], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def test_a_strict_tool_keeps_to_its_schema_when_the_model_chooses_to_call(server):
    (opening,) = server.post("/tokenize", prompt="<tool_call>")["tokens"]
    tools = [tool_of("pay", {"enum": [7]}, strict=True)]
    options = {"tools": tools, "max_tokens": 200, "extra_body": {"ignore_eos": True}}
    eager = server.chat(TEXT, logit_bias={opening: 100}, **options).choices[0]
    assert calls(eager)[:2] == [("pay", {"x": 7})] * 2
    free = options | {"logit_bias": {opening: -100}}
    assert server.text(TEXT, **free) == server.text(
        TEXT, **free | {"tools": [tool_of("pay", {"enum": [7]})]}
    )


@pytest.mark.parametrize(
    "field",
    [
        {"type": "array", "items": {"const": 1}, "uniqueItems": True},
        {"type": "string", "pattern": "^(?=a)"},
        {"$ref": "#/$defs/Gone"},
    ],
    ids=["keyword", "pattern", "reference"],
)
def test_only_a_strict_tool_is_refused_for_its_schema_and_by_name(server, field):
    options = {"tool_choice": "required", "max_tokens": 2}
    assert server.chat(TEXT, tools=[RESET, tool_of("file", field)], **options).choices
    for choice in "auto", "required":
        with pytest.raises(openai.BadRequestError, match=r"strict tool \W+file"):
            server.chat(TEXT, tools=[RESET, tool_of("file", field, True)], tool_choice=choice)


def test_the_rest_of_a_loose_schema_still_holds(server):
    field = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99}
    choice = server.chat(TEXT, tools=[tool_of("file", field)], **options).choices[0]
    assert calls(choice) in ([("file", {"x": []})], [("file", {"x": [1]})])
