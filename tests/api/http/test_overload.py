"""More requests, bytes and connections than the server's limits allow."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from chats import TEXT, picture, saved, user
from live import fetching, head, response, wait_for

LONG = {"messages": TEXT, "ignore_eos": True, "temperature": 0}


def error_of(sock):
    with sock:
        status, headers, body = response(sock)
    return status, headers["Retry-After"], json.loads(body)["error"]["code"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_there_is_room(tight, stream):
    with fetching(tight), fetching(tight), fetching(tight, n=9):  # the last takes two slots
        assert tight.metric("vlm_server:queued_requests") == 4
        assert error_of(tight.begin(messages=TEXT, stream=stream)) == (503, "1", "overloaded")
        assert tight.raw("/health")[0] == 200
    tight.wait_until_idle()
    assert tight.text(TEXT)
    assert tight.metric("vlm_server:error_responses_total", status="503")


def test_bodies_links_and_pixels_share_one_bound(tight):
    pixels = [user(*[picture(384, 384).point(lambda _: 0)] * 10)]  # a small body, and 4.4 MB
    with fetching(tight, padding="x" * 5_000_000), fetching(tight) as (client, fetch):
        for fields in {"messages": TEXT, "padding": "x" * 4_000_000}, {"messages": pixels}:
            assert error_of(tight.begin(**fields)) == (503, "1", "overloaded")
        with contextlib.suppress(ConnectionError):
            fetch.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(4_000_000))
        assert error_of(client) == (503, "1", "overloaded")
        assert tight.text(TEXT)
    tight.wait_until_idle()
    assert tight.chat(pixels).usage.prompt_tokens > 1440


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": TEXT, "padding": "x" * 9_000_000},
        {"messages": [user(*[saved(picture(384, 384).point(lambda _: 0))] * 20)]},
        LONG | {"logprobs": True, "top_logprobs": 20},
    ],
    ids=["body", "pixels", "answer"],
)
def test_what_could_never_fit_is_not_told_to_retry(tight, fields):
    assert error_of(tight.begin(**fields)) == (413, None, "request_too_large")


def test_the_memory_of_refused_requests_comes_back(server):
    body = json.dumps({"messages": [user(bytes(30 << 20))]}).encode()
    before = server.process.memory_info().rss
    for _ in range(2):
        assert b"not an image" in server.raw("/v1/chat/completions", body)[1]
    wait_for(lambda: server.process.memory_info().rss < before + (20 << 20), 15)


def test_a_body_of_countless_values_is_not_parsed(server):
    status, reply = server.raw("/tokenize", b'{"padding": [%b0]}' % (b"{}," * 1_000_001))
    assert (status, b"commas" in reply) == (413, True)


def test_answers_that_outgrow_the_pool_are_preempted_and_unchanged(tight):
    def ask(letter):
        return tight.text([user(letter * 1900)], max_tokens=500, extra_body={"ignore_eos": True})

    before = tight.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(ask, "XYZ"))
    assert tight.metric("vllm:num_preemptions_total") > before
    assert together == list(map(ask, "XYZ"))


def test_many_choices_do_not_keep_others_waiting(tight):
    with tight.begin("/v1/completions", prompt=[[1]] * 2000, max_tokens=200, ignore_eos=True):
        wait_for(lambda: tight.metric("vllm:num_requests_running"))
        ended = tight.metric("vllm:request_success_total", finished_reason="length")
        assert tight.text(TEXT)
        assert tight.metric("vllm:request_success_total", finished_reason="length") < ended + 50
    tight.wait_until_idle()


def test_500_connections_are_served_or_refused(tight):
    """tests/soak/crowd.py times /health meanwhile."""
    right = tight.text(TEXT)
    body = json.dumps({"messages": TEXT, "temperature": 0, "max_tokens": 8})
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(socket.create_connection(tight.address)) for _ in range(500)]
        for sock in crowd:
            sock.sendall(head("/v1/chat/completions", len(body)) + body.encode())
        assert tight.raw("/health")[0] == 200
        replies = list(map(response, crowd))
    assert {status for status, _, _ in replies} == {200, 503}
    for status, headers, reply in replies:
        if status == 200:
            assert json.loads(reply)["choices"][0]["message"]["content"] == right
        else:
            assert headers["Retry-After"]
