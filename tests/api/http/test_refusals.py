"""Bad input gets a 400 that names the cause, and hurts nobody else."""

import json

import openai
import pytest

from chats import TEXT, picture, saved, turn, user

JPEG = saved(picture(200, 200), "JPEG")
PART = "messages[0].content[0]"
FAULTS = [
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role", "'user'"),
    ({"messages": [{"role": "user"}]}, "messages[0]", "needs content"),
    ({"messages": [user({"type": "input_audio"})]}, f"{PART}.type", "'input_audio'"),
    ({"messages": [user({"type": "text"})]}, f"{PART}.text", "required"),
    ({"messages": [user(b"no picture")]}, PART, "not an image"),
    ({"messages": [user(JPEG[: len(JPEG) // 2])]}, PART, "truncated"),
    ({"messages": [user(picture(900, 2))]}, PART, "200 times"),
    ({"messages": [user(*[picture(1, 1)] * 101)]}, "messages[0].content[100]", "at most 100"),
    ({"messages": [turn("system", JPEG), user("Hi")]}, PART, "would drop"),
    ({"messages": [user("\ud83d")]}, None, "not valid JSON"),
    ({"temperature": -1}, "temperature", "from 0 to 2"),
    ({"temperature": float("nan")}, None, "not valid JSON"),
    ({"top_p": "high"}, "top_p", "number"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"repetition_penalty": 0}, "repetition_penalty", "above 0"),
    ({"top_logprobs": 3}, "top_logprobs", "needs logprobs"),
    ({"stop": ["x"] * 65}, "stop", "at most 64"),
    ({"cache_salt": ""}, "cache_salt", "at least 1"),
    ({"n": 129}, "n", "from 1 to 128"),
    ({"logit_bias": {"99999": 1}}, "logit_bias", "token ids must be from 0"),
    ({"logit_bias": {"1": 101}}, "logit_bias", "-100 to 100"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "above max_tokens"),
    ({"tool_choice": "required"}, "tool_choice", "needs tools"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
    ({"structured_outputs": {"regex": "(a"}}, "structured_outputs", "unclosed group"),
    ({"structured_outputs": {"json": {"not": {"type": "null"}}}}, "structured_outputs", "not"),
    ({"mm_processor_kwargs": {"max_pixel": 1}}, "mm_processor_kwargs", "mean 'max_pixels'"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "or -1"),
    ({"truncate_prompt_tokens": 9, "messages": [user(JPEG)]}, "truncate_prompt_tokens", "media"),
    ({"chat_template": "Hi"}, "chat_template", "not supported"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "param", "cause"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_named(server, stream, fields, param, cause):
    body = json.dumps({"messages": TEXT, "stream": stream} | fields).encode()
    status, reply = server.raw("/v1/chat/completions", body)
    error = json.loads(reply)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_json_object(server, body):
    status, reply = server.raw("/v1/chat/completions", body)
    assert status == 400
    assert "JSON" in json.loads(reply)["error"]["message"]


@pytest.mark.parametrize("parts", [["橋" * 400], ["x" * 5_000_000], [picture(384, 384)] * 8])
def test_an_overlong_prompt(server, parts):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat([user(*parts)])
    assert refusal.value.code == "context_length_exceeded"
    assert refusal.value.body["message"].startswith("This model's maximum context length is 1024")
    assert "context_length_exceeded" in refusal.value.body["message"]


@pytest.mark.parametrize("path", ["/tokenize", "/tokenize/media"])
def test_counting_refuses_a_template_as_a_chat_does(server, path):
    status, reply = server.raw(path, json.dumps({"messages": TEXT, "chat_template": "Hi"}).encode())
    assert (status, json.loads(reply)["error"]["param"]) == (400, "chat_template")


def test_a_refusal_is_logged_without_its_content(server):
    assert server.raw("/detokenize", b'{"model": "Confidential", "tokens": []}')[0] == 404
    assert "failed status=404 route=/detokenize code=model_not_found" in server.log
    assert "Confidential" not in server.log


def test_a_stream_goes_on_beside_refusals(server):
    options = {"max_tokens": 900, "extra_body": {"ignore_eos": True}}
    stream = server.chat(TEXT, stream=True, **options)
    chunks = [next(stream)]
    for fields, _, _ in FAULTS:
        server.raw("/v1/chat/completions", json.dumps({"messages": TEXT} | fields).encode())
    text = "".join(chunk.choices[0].delta.content for chunk in [*chunks, *stream])
    assert text == server.text(TEXT, **options)
    assert "Traceback" not in server.log
