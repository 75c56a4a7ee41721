"""The request fields and routes that vLLM adds to OpenAI's API."""

import json
from importlib.metadata import version

import pytest

from chats import ONE_IMAGE, TEXT
from live import ask, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}


def chunks(server, path, **fields):
    status, reply = server.raw(path, json.dumps(fields | {"stream": True}).encode())
    assert status == 200, reply
    return [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]


@pytest.mark.parametrize(
    ("side", "kept"), [(None, slice(-3, None)), ("left", slice(-3, None)), ("right", slice(3))]
)
def test_truncation_side_says_which_end_is_cut(server, side, kept):
    cut = {"truncate_prompt_tokens": 3, "truncation_side": side, "return_token_ids": True} | GREEDY
    ids = [50, 51, 52, 53, 54]
    assert (
        server.post(COMPLETIONS, prompt=ids, **cut)["choices"][0]["prompt_token_ids"] == ids[kept]
    )
    whole = server.post("/tokenize", messages=TEXT)["tokens"]
    assert server.post(CHAT, messages=TEXT, **cut)["prompt_token_ids"] == whole[kept]


def test_a_chats_token_ids_are_those_of_its_prompt_and_its_logprobs(server):
    fields = {"messages": ONE_IMAGE, "return_token_ids": True} | GREEDY
    named = {"logprobs": True, "top_logprobs": 1, "return_tokens_as_token_ids": True}
    reply = server.post(CHAT, **fields, **named)
    (choice,) = reply["choices"]
    assert reply["prompt_token_ids"] == server.post("/tokenize", messages=ONE_IMAGE)["tokens"]
    rows, names = choice["logprobs"]["content"], [f"token_id:{n}" for n in choice["token_ids"]]
    assert [row["token"] for row in rows] == [r["top_logprobs"][0]["token"] for r in rows] == names
    first, *rest = chunks(server, CHAT, **fields)
    assert first["prompt_token_ids"] == reply["prompt_token_ids"]
    assert not any("prompt_token_ids" in chunk for chunk in rest)
    assert "prompt_token_ids" not in server.post(CHAT, messages=TEXT, **GREEDY)


def test_a_stream_has_the_ids_of_tokens_that_show_no_text(scripted):
    fields = {"messages": TEXT, "return_token_ids": True, "temperature": 0}
    whole = scripted.post(CHAT, **fields)
    streamed = [n for c in chunks(scripted, CHAT, **fields) for n in c["choices"][0]["token_ids"]]
    assert streamed == whole["choices"][0]["token_ids"]
    assert len(streamed) == whole["usage"]["completion_tokens"]


def test_each_completion_has_its_own_prompts_ids(server):
    fields = {"prompt": [[50, 51], [52]], "n": 2, "return_token_ids": True} | GREEDY
    named = {"logprobs": 0, "echo": True, "return_tokens_as_token_ids": True}
    choices = server.post(COMPLETIONS, **fields, **named)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[50, 51], [50, 51], [52], [52]]
    streamed = [chunk["choices"][0] for chunk in chunks(server, COMPLETIONS, **fields)]
    for choice in choices:
        names = [f"token_id:{n}" for n in choice["prompt_token_ids"] + choice["token_ids"]]
        assert choice["logprobs"]["tokens"] == names
        assert list(choice["logprobs"]["top_logprobs"][-1]) == names[-1:]
        own = [piece for piece in streamed if piece["index"] == choice["index"]]
        assert [n for piece in own for n in piece["token_ids"]] == choice["token_ids"]
        prompts = [piece["prompt_token_ids"] for piece in own if "prompt_token_ids" in piece]
        assert prompts == [choice["prompt_token_ids"]]


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {"messages": TEXT}, "chatcmpl-job/7"),
        (COMPLETIONS, {"prompt": "Hi"}, "cmpl-job/7"),
        ("/v1/responses", {"input": "Hi"}, "job/7"),
    ],
)
def test_request_id_names_the_response_and_its_log_line(server, path, fields, expected):
    body = json.dumps(fields | GREEDY | {"request_id": "job/7"})
    _, headers, reply = ask(server, "POST", path, body=body)
    assert json.loads(reply)["id"] == headers["X-Request-Id"] == expected
    wait_for(lambda: f" {expected} length " in server.log, 30)
    assert "'request_id'" not in server.log


@pytest.mark.parametrize("given", ["a\r\nSet-Cookie: b", "a b", "橋", "a" * 129, 7])
def test_a_request_id_that_cannot_stand_in_a_header_is_refused(server, given):
    status, reply = server.raw(CHAT, json.dumps({"messages": TEXT, "request_id": given}).encode())
    assert (status, json.loads(reply)["error"]["param"]) == (400, "request_id")


def test_version_and_ping(server):
    assert json.loads(server.raw("/version")[1]) == {"version": version("vlm-server")}
    assert server.raw("/ping") == server.raw("/ping", b"") == (200, b"")


def test_invocations_is_the_route_that_its_body_suits(server):
    for path, fields in (CHAT, {"messages": ONE_IMAGE}), (COMPLETIONS, {"prompt": "Hi"}):
        direct, invoked = (server.post(each, **fields, **GREEDY) for each in (path, "/invocations"))
        assert invoked["choices"] == direct["choices"]
    *_, last = chunks(server, "/invocations", messages=TEXT, **GREEDY)
    assert last["choices"][0]["finish_reason"] == "length"
    status, reply = server.raw("/invocations", b'{"inputs": "Hi"}')
    assert (status, b"needs messages or prompt" in reply) == (400, True)
