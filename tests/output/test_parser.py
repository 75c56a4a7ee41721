"""Parses reasoning and tool calls alike, wherever the text is split into tokens."""

import json
import random

import pytest

from vlm_server.chat_formats import gemma4, qwen3_5
from vlm_server.chat_formats.deltas import joined
from vlm_server.chat_formats.qwen import FORMAT
from vlm_server.output.parser import OutputParser, ParserOptions, ReasoningOptions, ToolCallOptions

FIELDS = {"text": {"type": "string"}, "count": {"type": "integer"}, "rows": {"type": "array"}}
FIELDS |= {"flag": {"$ref": "#/$defs/flag"}, "note": {"type": "string", "nullable": True}}
SCHEMAS = {"f": {"properties": FIELDS, "$defs": {"flag": {"type": "boolean"}}}, "bad": {"$ref": 1}}
SCHEMAS["loose"] = {"properties": {"a": {"type": "STRING"}, "b": {"type": "string", "enum": None}}}


def options(reasoning="none", calls="none", stop_after_first=False, form=FORMAT):
    tool_calls = ToolCallOptions(form.tool_calls, SCHEMAS, calls == "constrained", stop_after_first)
    return ParserOptions(
        None if reasoning == "none" else ReasoningOptions(form.reasoning, reasoning == "open"),
        None if calls == "none" else tool_calls,
        form.reasoning.recurs,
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


def xml(name="f", **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def gemma(arguments):
    return "<|tool_call>call:f{" + arguments.replace("'", '<|"|>') + "}<tool_call|>"


def called(arguments, name="f"):
    """Text stands for arguments that are not valid JSON."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return [("name", name), ("arguments", text)]


XML = options("none", "possible", form=qwen3_5.FORMAT)
XML_THINKS = options("open", "possible", form=qwen3_5.FORMAT)
TAGS = 'a</parameter>\n</function> <parameter=b> </tool_call> </think> <tool_call|> <|" é\\'
ROWS = ['"</parameter><parameter=b>']
XML_CASES = [
    (XML, xml(text=7, count=7, flag=True), called({"text": "7", "count": 7, "flag": True})),
    (XML, xml(flag="false", note=None), called({"flag": False, "note": None})),
    (
        XML,
        xml(count="many", note=7, rows="[NaN]"),
        called({"count": "many", "note": "7", "rows": "[NaN]"}),
    ),
    (
        XML,
        xml("g", a=7, b="007", c="[a", d="{}"),
        called({"a": 7, "b": "007", "c": "[a", "d": {}}, "g"),
    ),
    (XML, xml("loose", a=7, b=7), called({"a": "7", "b": "7"}, "loose")),
    (XML, xml("bad", a="true"), called({"a": True}, "bad")),
    (XML, xml(text="\n  a \n\n", note=""), called({"text": "\n  a \n\n", "note": ""})),
    (XML, xml(text=TAGS, rows=json.dumps(ROWS)), called({"text": TAGS, "rows": ROWS})),
    (XML, xml(rows='["a', count=1), called({"rows": '["a', "count": 1})),
    (
        XML,
        f"So\n\n{xml()}\n{xml(count=1)}",
        [("content", "So"), *called({}), *called({"count": 1})],
    ),
    (XML, xml(text="a", count=1).replace("\n", ""), called({"text": "a", "count": 1})),
    (XML, xml(text="a").replace("</parameter>\n", ""), called({"text": "a"})),
    (XML, xml(count=1).removesuffix("</tool_call>"), called({"count": 1})),
    (XML, xml(text="abc").partition("</para")[0], called('{"text": "abc')),
    (XML, xml(count=12).partition("2")[0], called('{"count": ')),
    (XML, "<tool_call><function=f>go()</function></tool_call>", called("go()")),
    (XML, "<tool_call>\n<function=f", None),
    (XML, "Write <tool_call> and then <function=f>.", None),
    (XML, xml(""), None),
    (
        XML_THINKS,
        "A <tool_call> tag</think>B",
        [("reasoning", "A <tool_call> tag"), ("content", "B")],
    ),
    (
        XML_THINKS,
        f"Hm\n{xml()}\n</think>\nSo",
        [("reasoning", "Hm"), *called({}), ("content", "So")],
    ),
]
GEMMA = options("possible", "possible", form=gemma4.FORMAT)
REOPENED = options("open", "possible", form=gemma4.FORMAT)
CHANNEL, HM = "<|channel>thought\nHm\n<channel|>", ("reasoning", "Hm")
GEMMA_CASES = [
    (GEMMA, CHANNEL + "Yes", [HM, ("content", "Yes")]),
    (GEMMA, "<|channel>thought\n<channel|>Yes", [("content", "Yes")]),
    (GEMMA, "<|channel>thought<channel|><channel|>Yes<|channel>thou", [("content", "Yes")]),
    (GEMMA, f"So{CHANNEL}on", [("content", "So"), HM, ("content", "on")]),
    (REOPENED, "Hm<channel|>" + gemma("") * 2, [HM, *called({}), *called({})]),
    (REOPENED, "Hm" + gemma("a:-1.5"), [HM, *called({"a": -1.5})]),
    (
        GEMMA,
        gemma("a:{b:[1,[],{c:'7'}]},d:null"),
        called({"a": {"b": [1, [], {"c": "7"}]}, "d": None}),
    ),
    (GEMMA, gemma(f"a:'{TAGS}}},',b:''"), called({"a": TAGS + "},", "b": ""})),
    (
        GEMMA,
        gemma(" 'a,': None , x:y:True, b[0]:'c', "),
        called({"a,": None, "x:y": True, "b[0]": "c"}),
    ),
    (GEMMA, gemma("at:see:here"), called({"at": "see:here"})),
    (GEMMA, gemma("a:[1") + "So", [*called('{"a": [1'), ("content", "So")]),
    (GEMMA, gemma("a:'bc'").partition('"|>}')[0], called('{"a": "bc')),
    (GEMMA, "<|tool_call>f{}<tool_call|>", None),
]
ALL_CASES = CASES + XML_CASES + GEMMA_CASES


@pytest.mark.parametrize(("form", "text", "right"), ALL_CASES, ids=range(len(ALL_CASES)))
def test_a_whole_answer(form, text, right):
    assert read(form, [text]) == (right or [("content", text)])


@pytest.mark.parametrize(
    ("cases", "trials"),
    [(CASES, 3000), (XML_CASES, 1500), (GEMMA_CASES, 1500)],
    ids=["qwen", "qwen3_5", "gemma4"],
)
def test_any_cuts_and_any_end_give_the_same(cases, trials):
    rng = random.Random(0)
    for _ in range(trials):
        form = rng.choice(cases)[0]
        text = "".join(case[1] for case in rng.choices(cases, k=2))
        text = text[: rng.randint(0, len(text) + 20)]
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 80])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(form, pieces) == read(form, [text]), pieces


@pytest.mark.parametrize(
    ("calls", "arguments"), [("constrained", '{"a": "bc"}'), ("possible", LONG)]
)
def test_arguments_are_streamed_before_the_call_ends(calls, arguments):
    before = call(arguments).partition('"}}')[0]
    deltas = OutputParser(options("none", calls)).feed(before, last=False)
    assert [delta.text for delta in deltas] == ["zoom", arguments[:-2]]


@pytest.mark.parametrize(
    ("form", "text", "sent"),
    [
        (XML, xml(text="12 and on"), '{"text": "12'),
        (XML, xml(note="a < b and on"), '{"note": "a < b'),
        (XML, xml(other="several and on"), '{"other": "several'),
        (GEMMA, gemma("a:['b and on']"), '{"a": ["b'),
    ],
    ids=range(4),
)
def test_a_string_flows_as_it_is_written(form, text, sent):
    deltas = OutputParser(form).feed(text.partition(" and on")[0], last=False)
    assert [delta.text for delta in deltas] == ["f", sent]
