"""Ways to make the server hold more than its queue allows."""

import asyncio
import json
import socket

from live import head
from vlm_server.api.http.service import encode_json

PROBE = b"GET /health HTTP/1.1\r\nHost: here\r\n\r\n"


def test_only_one_pipelined_request_may_wait(tight):
    with socket.create_connection(tight.address, 30) as sock:
        sock.sendall(PROBE * 200)
        assert sock.makefile("rb").read().count(b"HTTP/1.1 200") == 2
    assert tight.raw("/health")[0] == 200


def test_an_unread_answer_stays_counted_in_the_queued_bytes(server):
    many = {"n": 8, "max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], **many}).encode()
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.settimeout(120)
        sock.connect(server.address)
        sock.sendall(head("/v1/chat/completions", len(body)) + body)
        assert sock.recv(12) == b"HTTP/1.1 200"
        assert server.metric("vlm_server:queued_bytes") > 5e6
    server.wait_until_idle(30)


def test_other_work_goes_on_while_a_large_reply_is_serialised():
    reply = {"rows": [{"token": "é", "logprob": -n / 7} for n in range(20_000)]}

    async def count_turns():
        work, turns = asyncio.ensure_future(encode_json(reply)), 0
        while not work.done():
            turns += 1
            await asyncio.sleep(0)
        return work.result(), turns

    body, turns = asyncio.run(count_turns())
    assert json.loads(body) == reply
    assert turns > 2
