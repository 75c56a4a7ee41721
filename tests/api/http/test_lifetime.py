"""Processes that end."""

import signal

import openai
import pytest

from chats import TEXT, document, picture, saved, user
from files import endless_pdf
from live import fetching, response, running, serving, wait_for

# Its choices would take minutes.
ENDLESS = {"stream": True, "max_tokens": None, "n": 128, "extra_body": {"ignore_eos": True}}
ORIGIN = "--allowed-media-domains", "127.0.0.1"


def assert_failed(server, stream, cause):
    with pytest.raises(openai.APIError, match=f"engine has stopped: {cause}"):
        list(stream)
    assert server.raw("/health")[0] == 503
    assert server.raw("/v1/completions", b'{"prompt": "Hi", "stream": true}')[0] == 503
    assert server.process.wait(30) == 1
    assert server.log.splitlines()[-1].startswith(f"vlm-server: the engine has stopped: {cause}")
    assert "Traceback" not in server.log


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dead_rank_fails_open_requests_and_the_server(qwen, ranks):
    with serving(qwen, "-tp", ranks, *ORIGIN) as server, fetching(server) as (client, _):
        next(stream := server.chat(TEXT, **ENDLESS))
        children = server.ranks
        children[-1].kill()
        assert response(client)[0] == 503
        assert_failed(server, stream, f"rank {ranks - 1} was killed by signal 9")
        assert not any(map(running, children))


def test_nothing_outlives_a_killed_front_end_or_listens_beyond_loopback(qwen):
    with serving(qwen, "-tp", 2) as server, server.begin(messages=[user(document(endless_pdf()))]):
        wait_for(lambda: any(worker.memory_info().rss > 60e6 for worker in server.workers))
        children = server.process.children(recursive=True)
        hosts = {link.laddr.ip for child in children for link in child.net_connections()}
        assert hosts == {"127.0.0.1"}
        assert not [m for child in children for m in child.memory_maps() if "/dev/shm" in m.path]
        server.process.kill()
        wait_for(lambda: not any(map(running, children)), 10)


def test_sigterm_lets_open_requests_finish_and_takes_no_others(qwen):
    options = {"max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with serving(qwen, *ORIGIN) as server, fetching(server, max_tokens=2) as (client, fetch):
        right, children = server.text(TEXT, **options), server.ranks
        stream = server.chat(TEXT, stream=True, **options)
        server.process.terminate()
        wait_for(lambda: server.raw("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.chat(TEXT)
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == right
        fetch.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + saved(picture(64, 64)))
        fetch.close()
        assert response(client)[0] == 200
        assert server.process.wait(10) == 0
        assert not any(map(running, children))


@pytest.mark.parametrize(
    ("ending", "grace", "status"), [(signal.SIGTERM, 1, 0), (signal.SIGINT, 300, 130)]
)
def test_the_end_of_the_grace_period_or_ctrl_c_fails_what_is_open(qwen, ending, grace, status):
    with serving(qwen, "--shutdown-timeout", grace, *ORIGIN) as server:
        next(stream := server.chat(TEXT, **ENDLESS))
        with fetching(server) as (client, _):
            server.process.send_signal(ending)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert response(client)[0] == 503
        assert server.process.wait(10) == status
        assert all(" INFO " in line for line in server.log.splitlines())
