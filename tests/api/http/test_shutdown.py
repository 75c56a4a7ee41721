"""Shutdown: signals, drains, and engine processes that die or hang."""

import http.client
import os
import signal
import time

import openai
import pytest

from chats import TEXT, document, picture, saved, user
from checkpoints import SMOLVLM
from files import endless_pdf
from live import fetching, response, running, serving, wait_for

# Its choices would take minutes.
ENDLESS = {"stream": True, "max_tokens": None, "n": 128, "extra_body": {"ignore_eos": True}}
FAULTY_RANK = """
import itertools, sys, threading
if sys.orig_argv[3:5] == ["vlm_server.engine.process", "1"]:
    from vlm_server.runner.runner import Runner
    launch, steps = Runner.launch, itertools.count()
    Runner.launch = lambda *a: {fault} if next(steps) == 2 else launch(*a)
"""
ORIGIN = "--allowed-media-domains", "127.0.0.1"


def with_fault(folder, fault):
    """Returns an environment in which rank 1 evaluates `fault` in place of its third step."""
    (folder / "sitecustomize.py").write_text(FAULTY_RANK.format(fault=fault))
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths}


def has_stopped_writing(server):
    before = server.metric("vllm:generation_tokens_total")
    time.sleep(0.5)
    return server.metric("vllm:generation_tokens_total") == before


def assert_failed(server, stream, cause, tracebacks=0):
    with pytest.raises(openai.APIError, match=f"engine has stopped: {cause}"):
        list(stream)
    assert server.raw("/health")[0] == 503
    assert server.raw("/v1/completions", b'{"prompt": "Hi", "stream": true}')[0] == 503
    assert server.process.wait(30) == 1
    assert server.log.splitlines()[-1].startswith(f"vlm-server: the engine has stopped: {cause}")
    assert server.log.count("Traceback") == tracebacks, server.log


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dead_rank_fails_open_requests_and_the_server(qwen, ranks):
    with serving(qwen, "-tp", ranks, *ORIGIN) as server, fetching(server) as (client, _):
        next(stream := server.chat(TEXT, **ENDLESS))
        children = server.ranks
        children[-1].kill()
        assert response(client)[0] == 503
        assert_failed(server, stream, f"rank {ranks - 1} was killed by signal 9")
        assert not any(map(running, children))


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_dead_rank_is_named_even_if_its_peer_notices_first(qwen, victim):
    with serving(qwen, "-tp", 2) as server:
        next(stream := server.chat(TEXT, **ENDLESS))
        rank = server.ranks[victim]
        rank.suspend()
        wait_for(lambda: has_stopped_writing(server))  # the peer is waiting for it
        server.process.suspend()
        rank.kill()
        time.sleep(1)
        server.process.resume()
        assert_failed(server, stream, f"rank {victim} was killed by signal 9")


def test_an_exception_in_one_rank_is_the_only_one_in_the_log(qwen, tmp_path):
    with serving(qwen, "-tp", 2, env=with_fault(tmp_path, "1 / 0")) as server:
        stream = server.chat(TEXT, **ENDLESS)
        assert_failed(server, stream, "rank 1 failed with ZeroDivisionError", tracebacks=1)
        assert "ZeroDivisionError: division by zero" in server.log


def test_a_frozen_rank_is_noticed_but_a_pause_of_the_whole_server_is_not_a_hang(qwen):
    with serving(qwen, "--engine-timeout", 2) as server:
        next(stream := server.chat(TEXT, **ENDLESS))
        (rank,) = server.ranks
        server.process.suspend(), rank.suspend()
        time.sleep(3)
        rank.resume(), server.process.resume()
        time.sleep(1)
        assert server.raw("/health")[0] == 200
        rank.suspend()
        assert_failed(server, stream, "rank 0 hung")
        assert not running(rank)


def test_a_deadlock_between_ranks_is_noticed(qwen, tmp_path):
    # Rank 1 waits for ever, as in a collective that another rank has left out.
    env = with_fault(tmp_path, "threading.Event().wait()")
    with serving(qwen, "-tp", 2, "--engine-timeout", 2, env=env) as server:
        assert_failed(server, server.chat(TEXT, **ENDLESS), "a step hung")


@pytest.mark.slow
def test_a_long_step_is_not_a_hang():
    with serving(SMOLVLM, "--engine-timeout", 2, "--no-enable-chunked-prefill") as server:
        assert server.text([user(picture(900, 200))], max_tokens=1)
        if server.metric("vlm_server:encoder_seconds_total") < 3:  # all in one step
            pytest.skip("this processor is too quick to show it")


def test_nothing_outlives_a_killed_front_end_or_listens_beyond_loopback(qwen):
    with serving(qwen, "-tp", 2) as server, server.begin(messages=[user(document(endless_pdf()))]):
        wait_for(lambda: any(worker.memory_info().rss > 60e6 for worker in server.workers))
        children = server.process.children(recursive=True)
        hosts = {
            connection.laddr.ip for child in children for connection in child.net_connections()
        }
        assert hosts == {"127.0.0.1"}
        assert not [m for child in children for m in child.memory_maps() if "/dev/shm" in m.path]
        server.ranks[1].suspend()
        server.process.kill()
        wait_for(lambda: not any(map(running, children)), 10)


def test_sigterm_lets_open_requests_finish_and_takes_no_others(qwen):
    options = {"max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with serving(qwen, *ORIGIN) as server, fetching(server, max_tokens=2) as (client, fetch):
        right, children = server.text(TEXT, **options), server.ranks
        stream = server.chat(TEXT, stream=True, **options)
        for process in server.process, *children:  # as systemd does
            process.terminate()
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


def stalled_readers(server, count):
    """Returns the sockets of streams that have filled their buffers, since nobody reads them."""
    fields = {"stream": True, "n": 16, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    links = [server.begin(messages=TEXT, **fields) for _ in range(count)]
    wait_for(
        lambda: (
            server.metric("vllm:num_requests_waiting") == 16 * count
            and has_stopped_writing(server)
            and not server.metric("vllm:num_requests_running")
        )
    )
    return links


def test_a_reader_that_lags_gets_its_error_and_one_that_never_reads_is_left(qwen):
    with serving(qwen) as server:
        lagging, stuck = stalled_readers(server, 2)
        with lagging, stuck:
            server.process.send_signal(signal.SIGINT)
            time.sleep(1.5)
            assert b"shutting down" in response(lagging)[2]
            assert server.process.wait(10) == 130
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                response(stuck)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_wait_for_a_lagging_reader(qwen):
    with serving(qwen) as server, stalled_readers(server, 1)[0]:
        server.process.send_signal(signal.SIGINT)
        time.sleep(1)
        assert running(server.process)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(3) == 130
