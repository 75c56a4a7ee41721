"""The proxy without Ray. A replica is the shared server, or a socket that the test speaks on."""

import json
import logging
import socket
import urllib.request

import pytest

from chats import TEXT
from live import ask, head, hosting, response, wait_for
from vlm_server.api.cluster.proxy import create_proxy
from vlm_server.api.cluster.replica_pool import ReplicaPool
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import EngineError

STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 999\r\n\r\n"


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def proxy(*urls, **given):
    async def locate(_):
        raise EngineError("it never comes back")

    settings = Settings(**given)
    return hosting(create_proxy(ReplicaPool(urls, locate, "inner", settings), settings))


@pytest.fixture
def fake():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def accept_post(fake):
    """Reads the next POST to its end and returns its socket. It answers health checks meanwhile."""
    while True:
        sock = fake.accept()[0]
        sock.settimeout(30)
        if (data := sock.recv(9999)).startswith(b"POST"):
            while not data.endswith(b"}"):
                data += sock.recv(9999)
            return sock
        with sock:
            sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


@pytest.fixture
def dead():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        yield url_of(not_listening)


def test_it_answers_as_a_single_server_does_past_a_dead_replica(server, dead):
    with proxy(dead, server.url, served_model_name="tiny") as one:
        chunks = one.chat(TEXT, stream=True)
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == server.text(TEXT)
        for path in "/", "/playground/page.js", "/v1/models", "/v1/models/", "/v1/models/a%20b":
            assert one.raw(path) == server.raw(path)
        for path in "/v1/chat/completions", "/nowhere":
            assert one.raw(path, b"{") == server.raw(path, b"{")
        assert [one.metric("vlm_server:replica_up", engine=n) for n in "01"] == [0, 1]
        name = "vllm:generation_tokens_total"
        assert one.metric(name, engine="1") == server.metric(name) > 0


def test_it_checks_the_api_key_and_adds_cors_headers(server):
    with proxy(server.url, api_key="none", allowed_origins=["http://a.test"]) as one:
        assert one.text(TEXT)
        assert one.raw("/v1/models")[0] == one.raw("/tokenize", b"{}")[0] == 401
        assert one.raw("/playground/../v1/models")[0] == 404
        assert one.metric("vlm_server:error_responses_total", engine="front", status="401") == 2
        page = urllib.request.Request(one.url, headers={"Origin": "http://a.test"})
        with urllib.request.urlopen(page) as reply:
            assert reply.headers["Access-Control-Allow-Origin"] == "http://a.test"
            assert "default-src" in reply.headers["Content-Security-Policy"]


def test_it_refuses_other_sites_and_relays_for_its_own(server):
    def status(headers):
        return ask(one, "POST", "/tokenize", headers, b'{"prompt": "Hi"}')[0]

    with proxy(server.url, allowed_hosts=["llm.test"]) as one:
        assert status({"Origin": "https://a.test"}) == status({"Host": "a.test"}) == 403
        assert status({"Origin": one.url}) == 200
        assert status({"Origin": "https://llm.test", "Host": "llm.test"}) == 200


def test_the_replica_answers_and_logs_under_the_proxys_id(server):
    with proxy(server.url) as one:
        fields = json.dumps({"messages": TEXT, "max_tokens": 1})
        _, headers, body = ask(one, "POST", "/v1/chat/completions", body=fields)
        assert headers.get_all("X-Request-Id") == [json.loads(body)["id"]]
        fields = json.dumps({"prompt": "Hi", "request_id": "mine"})
        _, headers, body = ask(one, "POST", "/v1/completions", body=fields)
        assert headers["X-Request-Id"] == json.loads(body)["id"] == "cmpl-mine"
        _, headers, _ = ask(one, "POST", "/tokenize", body=b"{")
        assert f"{headers['X-Request-Id']} failed status=400 route=/tokenize" in server.log


def test_limits_and_a_client_that_leaves(fake):
    with proxy(url_of(fake), max_num_queued_reqs=1, max_queued_bytes=9999) as one:
        with socket.create_connection(one.address) as large:
            large.sendall(head("/tokenize", 10_000) + bytes(10_000))
            assert response(large)[0] == 413
        with one.begin() as first, accept_post(fake) as work, one.begin() as second:
            status, headers, _ = response(second)
            assert (status, headers["Retry-After"]) == (503, "1")
            first.close()
            assert work.recv(1) == b""


def test_a_full_replica_is_passed_over(server, fake):
    with proxy(url_of(fake), server.url) as one, one.begin(messages=TEXT, max_tokens=1) as client:
        with accept_post(fake) as work:
            work.sendall(b"HTTP/1.1 503 Full\r\nContent-Length: 0\r\n\r\n")
        assert response(client)[0] == 200


def test_a_stream_that_breaks_off_ends_in_an_error(fake, caplog):
    caplog.set_level(logging.INFO)
    with proxy(url_of(fake)) as one, one.begin() as client:
        with accept_post(fake) as work:
            work.sendall(STREAM + b'data: {"n": 1}\n\ndata: {"n"')
            wait_for(lambda: b'"n": 1' in client.recv(9999, socket.MSG_PEEK), 30)
        _, headers, body = response(client)
        assert f"{headers['X-Request-Id']} failed in mid-stream" in caplog.text
        whole, failure = body.removesuffix(b"\n\n").split(b"\n\n")
        assert whole == b'data: {"n": 1}'
        assert "replica has stopped" in json.loads(failure[6:])["error"]["message"]


def test_a_stream_of_responses_ends_in_its_own_kind_of_error(fake):
    with proxy(url_of(fake)) as one, one.begin("/v1/responses") as client:
        with accept_post(fake) as work:
            work.sendall(STREAM + b'event: a\ndata: {"n": 0}\n\nevent: b\ndata: {"n": 1}\n\n')
            wait_for(lambda: b'"n": 1' in client.recv(9999, socket.MSG_PEEK), 30)
        failure = json.loads(response(client)[2].split(b"event: error\ndata: ")[1])
    assert (failure["type"], failure["sequence_number"]) == ("error", 2)
    assert "replica has stopped" in failure["message"]


def test_anthropics_routes_keep_their_format(server, fake):
    with proxy(server.url) as one:
        fields = json.dumps({"messages": TEXT, "max_tokens": 1})
        _, headers, body = ask(one, "POST", "/v1/messages?beta=true", body=fields)
        assert headers.get_all("Request-Id") == [json.loads(body)["id"]]
    with proxy(url_of(fake), max_num_queued_reqs=1) as one, one.begin("/v1/messages") as client:
        with accept_post(fake) as work:
            status, refusal = one.raw("/v1/messages", b"{}")
            assert (status, json.loads(refusal)["error"]["type"]) == (503, "overloaded_error")
            work.sendall(STREAM + b'data: {"n": 1}\n\n')
            wait_for(lambda: b'"n": 1' in client.recv(9999, socket.MSG_PEEK), 30)
        assert b'\n\nevent: error\ndata: {"type": "error", "error": {' in response(client)[2]


def test_without_any_replica_it_is_unhealthy(dead):
    with proxy(dead) as one, one.begin() as client:
        status, headers, _ = response(client)
        assert (status, headers["Retry-After"], one.raw("/health")[0]) == (503, "1", 503)
