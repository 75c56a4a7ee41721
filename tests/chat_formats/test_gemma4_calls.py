"""Calls that stray from Gemma 4's syntax, as the model's may when no grammar applies."""

import json

import pytest

from call_formats import read_calls
from vlm_server.chat_formats.gemma4 import FORMAT, QUOTE

SCHEMAS = {"f": {"properties": {"at": {}, "at:x": {}}}}


def read(arguments, schemas=SCHEMAS):
    text = "<|tool_call>call:f{" + arguments.replace("'", QUOTE) + "}<tool_call|>"
    ((_, parsed),) = read_calls(FORMAT, text, schemas)
    return parsed


@pytest.mark.parametrize("text", ["ls a,b:c", "f() {x[0]}", 'a",b:"', "a,\\", "", "a,\n\tb:1"])
def test_a_string_in_jsons_quotes_keeps_its_delimiters(text):
    right = {"a": text, "b,c": [text, {"d": text}]}
    assert read(json.dumps(right)[1:-1]) == right
    raw = json.dumps(text).replace("\\n\\t", "\n\t")
    assert read(f"a:{raw},b:[{raw}]") == {"a": text, "b": [text]}


def test_a_quote_inside_a_bare_string_opens_nothing():
    assert read('a:5" nail,b:1') == {"a": '5" nail', "b": 1}


def test_the_schema_says_which_colon_ends_a_key():
    assert read("at:12:30") == {"at": "12:30"}
    assert read("at:x:1,b:{at:y:2}") == {"at:x": 1, "b": {"at:y": 2}}
    for schemas in {}, {"f": None}, {"f": {"properties": 1}}:
        assert read("at:y:1", schemas) == {"at:y": 1}


@pytest.mark.parametrize("arguments", ["a:'x','y'", "a:'x','y',b:1", 'a:"x'])
def test_a_string_without_a_key_or_an_end_leaves_the_json_incomplete(arguments):
    with pytest.raises(json.JSONDecodeError):
        read(arguments)
