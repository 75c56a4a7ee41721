"""Request ids, and what the log says of a failure."""

import json
import logging
import re

import pytest
from fastapi import FastAPI

from chats import TEXT
from live import ask, hosting, wait_for
from vlm_server.api.http.errors import handle_errors, with_request_ids
from vlm_server.api.http.request_log import RELAYED_ID_HEADER, without_user_text

CHAT = "/v1/chat/completions"
SECRET = "Confidential\n12:00:00 INFO forged"


def post(server, path, fields, headers=None):
    status, headers, body = ask(server, "POST", path, headers, json.dumps(fields))
    (request_id,) = headers.get_all("X-Request-Id")
    return status, request_id, body


def failure_line(server, request_id):
    (line,) = wait_for(lambda: re.findall(f"{request_id} failed (.*)", server.log), 30)
    return line


@pytest.mark.parametrize(
    ("path", "prefix", "fields"),
    [
        (CHAT, "chatcmpl-", {"messages": TEXT, "max_tokens": 1}),
        ("/v1/completions", "cmpl-", {"prompt": "Hi", "max_tokens": 1}),
        ("/v1/responses", "resp_", {"input": "Hi", "max_output_tokens": 1}),
    ],
)
def test_the_header_has_the_id_of_an_answer_or_a_failure(server, path, prefix, fields):
    _, request_id, body = post(server, path, fields, {RELAYED_ID_HEADER: f"{prefix}forged"})
    assert json.loads(body)["id"] == request_id
    assert re.fullmatch(prefix + "[0-9a-f]{32}", request_id)
    _, streamed_id, body = post(server, path, fields | {"stream": True})
    assert f'"id": "{streamed_id}"' in body.decode()
    _, failed_id, _ = post(server, path, [])
    reason = 'reason="the body must be a JSON object"'
    assert failure_line(server, failed_id).endswith(f"route={path} code=None param=None {reason}")
    assert len({request_id, streamed_id, failed_id}) == 3


@pytest.mark.parametrize(
    ("fields", "logged"),
    [
        ({"model": SECRET}, 'param=model reason="The model ... does not exist.'),
        ({"temperature": -1}, 'param=temperature reason="must be'),
        ({"logit_bias": {SECRET: 1}}, 'param=logit_bias reason="Input should be a valid integer'),
        ({"mm_processor_kwargs": {SECRET: 1}}, 'param=mm_processor_kwargs reason="... is unknown'),
        ({"structured_outputs": {"grammar": f"start: {SECRET}"}}, "param=structured_outputs"),
        ({"messages": [{"role": "user", "content": [{"type": SECRET}]}]}, "messages[0].content[0]"),
    ],
)
def test_a_refusal_is_logged_with_its_reason_and_no_user_text(server, fields, logged):
    _, request_id, _ = post(server, CHAT, {"messages": TEXT} | fields)
    assert logged in failure_line(server, request_id)
    assert not re.search("Confidential|forged", server.log)


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("the model's template fails: no role Secret", "the model's template fails"),
        (f"""{'''a "b" it's: c'''!r} is unknown""", "... is unknown"),
        (f"takes numbers, not {'a long secret'!r:.9}", "takes numbers, not ..."),
        ("takes numbers, not [1, secret]", "takes numbers, not"),
        ("cannot reach https://a.test/b or a.test or 10.0.0.1", "cannot reach ... or ... or ..."),
        ("has 1,024 tokens (0.5 too many)\nsecret", "has 1,024 tokens (0.5 too many)"),
    ],
)
def test_only_the_servers_own_words_are_kept(message, logged):
    assert without_user_text(message) == logged


def test_a_failure_in_mid_stream_is_logged(tight):
    status, request_id, _ = post(tight, "/v1/completions", {"prompt": "a~", "stream": True})
    line = failure_line(tight, request_id)
    assert status == 200
    assert line.startswith('in mid-stream code=nan_logits param=None reason="no token could be')


def test_a_crash_is_logged_with_its_place_but_not_its_message(caplog):
    caplog.set_level(logging.INFO)
    app = FastAPI()
    app.add_middleware(with_request_ids, handle_errors(app, lambda _: None))

    @app.post("/crash")
    async def crash():
        raise KeyError(SECRET)

    with hosting(app) as own:
        status, request_id, _ = post(own, "/crash", {})
    assert status == 500
    assert re.search(
        f"{request_id} crashed\nTraceback.*in crash\n.*\nKeyError\n", caplog.text, re.S
    )
    assert f"{request_id} failed status=500 route=/crash" in caplog.text
    assert "Confidential" not in caplog.text
