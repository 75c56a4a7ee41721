"""A field that another API obeys is obeyed or refused here. Any other is logged."""

import json
import random

import pytest

from chats import TEXT
from live import wait_for
from vlm_server.api.http import json_body
from vlm_server.types.errors import RequestError

BODIES = {
    "/v1/chat/completions": {"messages": TEXT},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
}


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "fields",
    [
        {"images": ["AAAA"]},
        {"extra_body": {"top_k": 1}},
        {"system": "Be brief."},
        {"documents": [{"text": "Hi"}]},
        {"truncation_side": "middle"},
        {"do_sample": False},
        {"options": {"temperature": 0}},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_obeyed_is_refused_on_each_route(server, path, fields):
    status, reply = server.raw(path, json.dumps(BODIES[path] | fields).encode())
    assert (status, json.loads(reply)["error"]["param"]) == (400, *fields)


@pytest.mark.parametrize("path", BODIES)
def test_a_synonym_is_obeyed_and_harmless_values_pass(server, path):
    harmless = {"images": [], "extra_body": {}, "typical_p": 1.0, "n_predict": -1}
    reply = server.post(path, max_new_tokens=3, ignore_eos=True, **BODIES[path], **harmless)
    usage = reply["usage"]
    assert usage["total_tokens"] - usage.get("prompt_tokens", usage.get("input_tokens")) == 3
    conflict = BODIES[path] | {"max_new_tokens": 3, "max_tokens": 4}
    assert server.raw(path, json.dumps(conflict).encode())[0] == 400


@pytest.mark.parametrize("name", ["enable_thinking", "think"])
def test_thinking_is_turned_off_from_the_top_level(thinker, name):
    usage = thinker.chat(TEXT, extra_body={name: False}).usage
    assert usage.completion_tokens_details.reasoning_tokens == 1


def test_a_schema_in_the_wrong_place_is_not_taken_for_any_object(server):
    form = {"type": "json_schema", "json_schema": {"type": "object", "properties": {}}}
    body = json.dumps({"messages": TEXT, "response_format": form}).encode()
    assert "under the key 'schema'" in server.raw("/v1/chat/completions", body)[1].decode()


def test_an_unknown_name_is_logged_once_and_text_never(server):
    message = {"role": "user", "content": [{"text": "Hi", "tint": 1}], "mood": 1}
    for _ in range(2):
        server.chat([message], extra_body={"flavour": 1, "my secret": 1, "user": "u"})
    wait_for(lambda: "'tint'" in server.log)
    assert [server.log.count(f"'{name}'") for name in ("flavour", "mood", "tint")] == [1, 1, 1]
    assert "my secret" not in server.log
    assert "'user'" not in server.log


def test_a_body_parsed_in_pieces_is_the_same_or_as_wrong(monkeypatch):
    def outcome(parse, data):
        try:
            return parse(data)
        except RequestError:
            return None

    def text():
        return "".join(
            rng.choices(["abcdefghijklm", *'"\\/,: \n橋🙂'], [9] + [1] * 9, k=rng.randint(0, 9))
        )

    monkeypatch.setattr(json_body, "LONG_STRING_BYTES", 8)
    monkeypatch.setattr(json_body, "PIECE_BYTES", 16)
    rng = random.Random(0)
    for _ in range(3000):
        body = {text(): [text(), list(range(9)), {"a": text()}], "b": text()}
        data = bytearray(json.dumps(body, ensure_ascii=rng.random() < 0.5).encode())
        assert json_body.parsed_in_pieces(data) == body
        data[rng.randrange(2, len(data))] = rng.choice(b'"\\a\n')
        assert outcome(json_body.parsed_in_pieces, data) == outcome(json_body.parsed, data)


@pytest.mark.parametrize("padding", [0, json_body.LARGE_BYTES], ids=["small", "large"])
def test_a_body_is_utf_8_with_or_without_a_byte_order_mark(server, padding):
    text = json.dumps({"prompt": "橋", "user": "a" * padding}, ensure_ascii=False)
    plain, marked, wide = (
        server.raw("/tokenize", text.encode(encoding))
        for encoding in ("utf-8", "utf-8-sig", "utf-16")
    )
    assert plain[0] == 200
    assert marked == plain
    assert wide[0] == 400
    assert b"not valid JSON in UTF-8" in wide[1]
