import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from chats import ONE_IMAGE, TEXT


class Leg(BaseModel):
    side: Literal["left", "right"]


class Animal(BaseModel):
    name: str = Field(max_length=6)
    legs: list[Leg] = Field(max_length=2)
    age: int | None = Field(ge=0, le=30)


def test_the_client_parses_a_pydantic_model(server):
    reply = server.client.chat.completions.parse(
        model="tiny", messages=ONE_IMAGE, response_format=Animal, n=8, seed=0
    )
    assert all(isinstance(choice.message.parsed, Animal) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"[0-9]{3}-橋"}, "[0-9]{3}-橋"),
        ({"choice": ['a "b"', "é|🙂"]}, r'a "b"|é\|🙂'),
        ({"grammar": 'start: "x" ("y" | "z")'}, "x[yz]"),
        ({"grammar": 'root ::= "x" [yz]'}, "x[yz]"),
        ({"json": {"const": [1, 2]}, "disable_any_whitespace": True}, r"\[1, 2\]"),
        ({"json": '{"enum": [1, "a"]}'}, '1|"a"'),
    ],
)
def test_each_kind_of_constraint(server, wanted, pattern):
    extra = {"structured_outputs": wanted, "ignore_eos": True}
    for choice in server.chat(TEXT, temperature=1, n=4, max_tokens=40, extra_body=extra).choices:
        assert re.fullmatch(pattern, choice.message.content)
        assert choice.finish_reason == "stop"


def test_a_json_object(server):
    bias = {server.post("/tokenize", prompt=mark)["tokens"][0]: 6 for mark in '"}'}
    text = server.text(
        TEXT, response_format={"type": "json_object"}, logit_bias=bias, max_tokens=500
    )
    assert isinstance(json.loads(text), dict)


def test_free_requests_in_the_same_batch_are_untouched(server):
    def ask(guided):
        extra = {"structured_outputs": {"regex": "[a-c]{200}"}} if guided else {"ignore_eos": True}
        return server.text(TEXT, max_tokens=200, extra_body=extra)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, [True, False] * 3)) == [ask(True), ask(False)] * 3


def test_an_unsupported_keyword_is_named(server):
    schema = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        server.chat(TEXT, response_format={"type": "json_schema", "json_schema": schema})
    assert refusal.value.param == "response_format"


def test_an_end_in_mid_reasoning_does_not_escape_the_grammar(thinker):
    (end,) = thinker.post("/tokenize", prompt="<|im_end|>", add_special_tokens=False)["tokens"]
    wanted = {"structured_outputs": {"choice": ["yes"]}, "thinking_token_budget": 4}
    assert thinker.text(TEXT, max_tokens=30, logit_bias={end: 100}, extra_body=wanted) == "yes"


@pytest.mark.parametrize(
    ("wanted", "written", "given"),
    [
        ({"choice": ["yes", "no"]}, " Yes", "yes"),
        ({"choice": ["Yes", "No"]}, " yes", "Yes"),
        ({"choice": ["y", "Y"]}, " Y", "Y"),
        ({"choice": [" Y", "n"]}, "  Y", " Y"),
        ({"regex": "[XY]1"}, " Y1", "Y1"),
        ({"regex": " ?[XY]1"}, " Y1", " Y1"),
        ({"grammar": 'start: "Y" | "N"'}, " Y", "Y"),
        ({"json": {"enum": ["Y", "N"]}}, ' "Y"', '"Y"'),
    ],
)
def test_the_model_may_spell_an_answer_its_own_way(server, wanted, written, given):
    ids = [server.post("/tokenize", prompt=character)["tokens"][0] for character in written]
    options = {
        "logit_bias": {
            token_id: 100 - 20 * place for place, token_id in enumerate(dict.fromkeys(ids))
        },
        "extra_body": {"structured_outputs": wanted},
    }
    (choice,) = server.chat(TEXT, logprobs=True, **options).choices
    assert "".join(row.token for row in choice.logprobs.content[:-1]) == written
    assert choice.message.content == given
    chunks = server.chat(TEXT, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == given


def test_a_single_token_is_not_spent_on_the_space(server):
    (space,) = server.post("/tokenize", prompt=" ")["tokens"]
    wanted = {"structured_outputs": {"choice": ["1", "2"]}}
    assert server.text(TEXT, max_tokens=1, logit_bias={space: 100}, extra_body=wanted) in ("1", "2")


@pytest.mark.parametrize("echo", [False, True])
def test_a_completions_offsets_leave_the_dropped_space_out(server, echo):
    (space,) = server.post("/tokenize", prompt=" ")["tokens"]
    options = {"logit_bias": {space: 100}, "structured_outputs": {"regex": "[XY]1"}, "logprobs": 0}
    (choice,) = server.post("/v1/completions", prompt="Hi", echo=echo, **options)["choices"]
    rows = choice["logprobs"]
    assert " " in rows["tokens"]
    assert choice["text"][rows["text_offset"][rows["tokens"].index("1")] :] == "1"
