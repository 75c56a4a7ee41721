"""Clients that leave or lag."""

import contextlib
import json
import select
import socket

import pytest

from chats import TEXT, document, picture, user
from checkpoints import SMOLVLM
from files import endless_pdf, pdf
from live import fetching, head, response, running, serving, wait_for

SOON = 15  # seconds; the work that each client leaves behind would take longer
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def slow():
    with serving(SMOLVLM, "--max-num-seqs", 1, "--max-num-batched-tokens", 32) as server:
        yield server
        assert "Traceback" not in server.log


@both_ways
def test_leaving_ends_a_fetch(tight, stream):
    with fetching(tight, stream=stream) as (client, fetch):
        client.close()
        fetch.settimeout(SOON)
        assert fetch.recv(1) == b""
    tight.wait_until_idle(SOON)


def test_an_endless_pdf_page_delays_no_other_request_and_ends_when_its_client_leaves(tight):
    with tight.begin(messages=[user(document(endless_pdf()))]):
        (worker,) = wait_for(
            lambda: [
                one
                for one in tight.workers
                if one.cpu_percent(0.3) > 10 and one.memory_info().rss > 60e6
            ]
        )
        assert tight.text([user(picture(64, 64), document(pdf("One")))], timeout=SOON)
        assert running(worker)
    wait_for(lambda: not running(worker), SOON)


@both_ways
@pytest.mark.parametrize(
    ("content", "begun"),
    [
        (picture(1500, 1500), ("vlm_server:encoder_seconds_total", {})),
        ("1" * 8000, ("vlm_server:bucket_rows_total", {"graph": "prefill"})),
        ("Hi", ("vllm:generation_tokens_total", {})),
    ],
    ids=["encoding", "prefill", "decode"],
)
def test_leaving_ends_the_engines_work_and_a_wait_for_it(slow, stream, content, begun):
    def work():
        return slow.total(begun[0], **begun[1])

    before, options = work(), {"stream": stream, "ignore_eos": True, "cache_salt": str(stream)}
    with slow.begin(messages=[user(content)], **options):
        wait_for(lambda: work() > before)
        with slow.begin(messages=TEXT, **options):
            wait_for(lambda: slow.metric("vllm:num_requests_waiting"))
        wait_for(lambda: not slow.metric("vllm:num_requests_waiting"), SOON)
        assert slow.metric("vllm:num_requests_running") == 1
    slow.wait_until_idle(SOON)
    assert slow.metric("vllm:request_success_total", finished_reason="length") == 0


def test_a_reader_that_stalls_gives_way_and_loses_nothing(server):
    fields = {"messages": TEXT, "n": 12, "max_tokens": 950, "ignore_eos": True, "seed": 1}
    with server.begin(stream=True, logprobs=True, top_logprobs=20, **fields) as sock:
        wait_for(  # a tiny model may finish its first choices before the pause reaches it
            lambda: (
                server.metric("vllm:num_requests_waiting")
                and not server.metric("vllm:num_requests_running")
                and not server.metric("vllm:kv_cache_usage_perc")
            )
        )
        assert server.text(TEXT)
        *events, _, _ = response(sock)[2].split(b"\n\n")
    texts = [""] * 12
    for event in events:
        (choice,) = json.loads(event.removeprefix(b"data: "))["choices"]
        texts[choice["index"]] += choice["delta"]["content"]
    right = server.post("/v1/chat/completions", **fields)["choices"]
    assert texts == [choice["message"]["content"] for choice in right]


def test_a_reader_that_never_returns_is_dropped(tight):
    fields = {"n": 128, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with tight.begin(messages=TEXT, stream=True, **fields) as sock:
        wait_for(lambda: tight.metric("vlm_server:queued_requests"))
        tight.wait_until_idle(30)
        with pytest.raises(ConnectionResetError):
            response(sock)


def test_senders_that_stall_are_dropped_and_hold_no_queue_slot(tight):
    beginnings = [b"", b"POST /tokenize HT", *[head("/tokenize", 999) + b"{"] * 4]
    with contextlib.ExitStack() as stack:
        socks = [
            stack.enter_context(socket.create_connection(tight.address, SOON)) for _ in beginnings
        ]
        for sock, beginning in zip(socks, beginnings, strict=True):
            sock.sendall(beginning)
        wait_for(lambda: tight.metric("vlm_server:queued_bytes") == 4 * 65)
        assert tight.text(TEXT)
        # A trickle of bytes does not extend the deadline.
        wait_for(lambda: select.select(socks[-1:], [], [], 0)[0] or not socks[-1].send(b" "), SOON)
        assert [sock.recv(1) for sock in socks[:2]] == [b""] * 2
        assert [response(sock)[0] for sock in socks[2:]] == [408] * 4


@pytest.mark.slow
def test_a_busy_clients_connection_is_kept_for_it(server):
    with server.begin("/tokenize", prompt="Hi") as sock:
        assert response(sock)[0] == 200
        assert not select.select([sock], [], [], 7)[0]


def test_endless_headers_are_cut_off(tight):
    with socket.create_connection(tight.address, SOON) as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nPadding: " + b"x" * 66_000)
        assert response(sock)[::2] == (400, b"The request's headers are too long.")
