"""Parses reasoning and tool calls alike, wherever the text is split into tokens."""

import json
import random

import pytest

from vlm_server.chat_formats.deltas import joined
from vlm_server.chat_formats.qwen import FORMAT
from vlm_server.output.parser import OutputParser, ParserOptions, ReasoningOptions, ToolCallOptions


def options(reasoning="none", calls="none", stop_after_first=False):
    tool_calls = ToolCallOptions(FORMAT.tool_calls, {}, calls == "constrained", stop_after_first)
    return ParserOptions(
        None if reasoning == "none" else ReasoningOptions(FORMAT.reasoning, reasoning == "open"),
        None if calls == "none" else tool_calls,
    )


THINKS, CALLS = options("open", "possible"), options("none", "possible")
TRICKY = json.dumps(
    {"text": 'a "}</tool_call> </think> \\', "list": [{"é": "<"}]}, ensure_ascii=False
)
LONG = json.dumps({"text": "word " * 100})


def call(arguments, name="zoom"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def read(form, pieces):
    parser = OutputParser(form)
    deltas = [delta for piece in pieces for delta in parser.feed(piece, last=False)]
    return [delta[:2] for delta in joined(deltas + parser.feed("", last=True))]


CASES = [
    (options(), " <think>a</think> <tool_call>\n", None),
    (
        THINKS,
        "\nHm, a < b.\n</think>\n\nYes </think> \n",
        [("reasoning", "Hm, a < b."), ("content", "Yes </think> \n")],
    ),
    (THINKS, "Cut <tool_call> </thi", [("reasoning", "Cut <tool_call> </thi")]),
    (
        options("possible"),
        "\n<think>\nHm</think>Yes",
        [("reasoning", "Hm"), ("content", "Yes")],
    ),
    (options("possible"), " Say <think>", None),
    (
        THINKS,
        f"Hm</think>\n\n{call(TRICKY)}",
        [("reasoning", "Hm"), ("name", "zoom"), ("arguments", TRICKY)],
    ),
    (
        CALLS,
        f"So <<{call('{}')}\n{call(LONG, 'note')}\n",
        [
            ("content", "So <<"),
            ("name", "zoom"),
            ("arguments", "{}"),
            ("name", "note"),
            ("arguments", LONG),
        ],
    ),
    (
        options("none", "possible", True),
        call("{}") + call("{}"),
        [("name", "zoom"), ("arguments", "{}")],
    ),
    (
        CALLS,
        '<tool_call>{"arguments": {"a":1}, "name": "zoom"}',
        [("name", "zoom"), ("arguments", '{"a": 1}')],
    ),
    (CALLS, '<tool_call>{"name": "zoom"}</tool_call>', [("name", "zoom"), ("arguments", "{}")]),
    (CALLS, "Well: " + call('{"a": }') + " and on", None),
    (CALLS, "<tool_call>zoom()</tool_call>", None),
    (CALLS, "<tool_call>[1]</tool_call>", None),
    (CALLS, call('{"a": 1}')[:45], None),
    (options("none", "constrained"), json.dumps({"quote": call("{}")}), None),
]


@pytest.mark.parametrize(("form", "text", "right"), CASES, ids=range(len(CASES)))
def test_a_whole_answer(form, text, right):
    assert read(form, [text]) == (right or [("content", text)])


def test_any_cuts_and_any_end_give_the_same():
    dice = random.Random(0)
    for _ in range(3000):
        form = dice.choice(CASES)[0]
        text = "".join(case[1] for case in dice.choices(CASES, k=2))
        text = text[: dice.randint(0, len(text) + 20)]
        cuts = sorted(dice.choices(range(len(text) + 1), k=dice.choice([1, 5, 80])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(form, pieces) == read(form, [text]), pieces


@pytest.mark.parametrize(
    ("calls", "arguments"), [("constrained", '{"a": "bc"}'), ("possible", LONG)]
)
def test_arguments_are_streamed_before_the_call_ends(calls, arguments):
    before = call(arguments).partition('"}}')[0]
    deltas = OutputParser(options("none", calls)).feed(before, last=False)
    assert [delta.text for delta in deltas] == ["zoom", arguments[:-2]]
