"""Replicas on a real Ray, which is too heavy for plain `pytest`. It needs the `ray` extra."""

import contextlib
import ipaddress
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import psutil
import pytest

from chats import TEXT, picture, user
from live import TIMEOUT_SECONDS, run, running, serving, wait_for
from vlm_server.planning.placement import place

RAY_LOGS = Path(tempfile.gettempdir(), "ray")
KEY = "open-sesame"
LONG = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}
# `ray start` is not used, because its head node queries cloud metadata addresses.
CLUSTER = """
import json, os, sys
from vlm_server.api.cluster.launch import _connected
with _connected(None):
    import ray
    variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    print(json.dumps([ray.get_runtime_context().gcs_address, variables]), flush=True)
    sys.stdin.read()
"""


def chat(server, messages, **options):
    options = {"model": "", "temperature": 0, "max_tokens": 8} | options
    client = server.client.with_options(api_key=KEY)
    return client.chat.completions.create(messages=messages, **options)


def descendants(process, word=""):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def each(server, name):
    return [server.total(name, engine=engine) for engine in "01"]


@pytest.fixture(scope="class")
def pair(qwen):
    with serving(
        qwen, "--data-parallel-size", 2, "--api-key", KEY, "--engine-timeout", 20
    ) as server:
        yield server
        print(server.log)


class TestTwoLocalReplicas:
    """These tests must run in this order, since the last one stops the replicas."""

    def test_everything_listens_on_loopback_and_no_dashboard_runs(self, pair):
        connections = [
            (process.name(), connection)
            for process in [pair.process, *descendants(pair.process)]
            if running(process)
            for connection in process.net_connections()
        ]
        assert len(connections) > 10
        for name, connection in connections:
            for host, _ in filter(None, [connection.laddr, connection.raddr]):
                address = ipaddress.ip_address(host.removeprefix("::ffff:"))
                assert address.is_loopback, (name, connection)
        assert not descendants(pair.process, "dashboard/dashboard.py")

    def test_the_replicas_divide_the_physical_cores(self, pair):
        threads = os.environ.get("OMP_NUM_THREADS") or str(place(2)[0].threads)
        ranks = descendants(pair.process, "vlm_server.engine.process")
        assert [rank.environ()["OMP_NUM_THREADS"] for rank in ranks] == [threads] * 2
        assert all(rank.environ()["RAY_NUM_THREADS_ENV_VARS"] == "" for rank in ranks)

    def test_a_stream_equals_the_whole_answer(self, pair):
        pieces = [chunk.choices[0].delta.content or "" for chunk in chat(pair, TEXT, stream=True)]
        assert len(pieces) > 2
        assert "".join(pieces) == chat(pair, TEXT).choices[0].message.content

    def test_conversations_spread_and_follow_ups_hit_the_cache(self, pair):
        before = each(pair, "vllm:mm_cache_queries_total")
        chats = [[user(picture(200, 200, seed), "What is this?")] for seed in range(6)]
        firsts = [chat(pair, messages).usage for messages in chats]
        after = each(pair, "vllm:mm_cache_queries_total")
        assert all(now > then for now, then in zip(after, before, strict=True))
        for messages, first in reversed(list(zip(chats, firsts, strict=True))):
            messages += [{"role": "assistant", "content": "A blot."}, user("Why?")]
            cached = chat(pair, messages).usage.prompt_tokens_details.cached_tokens
            assert cached > first.prompt_tokens - 32 > first.prompt_tokens_details.cached_tokens

    def test_a_client_that_leaves_stops_its_work(self, pair):
        with chat(pair, TEXT, stream=True, n=8, **LONG) as stream:
            next(stream)
        wait_for(lambda: pair.total("vllm:request_success_total", finished_reason="abort"), 20)
        wait_for(lambda: not pair.total("vllm:num_requests_running"), 20)

    @pytest.mark.parametrize(
        ("victim", "fate"),
        [("ServeReplica", "kill"), ("engine.process", "kill"), ("child_server", "suspend")],
    )
    def test_a_lost_replica_is_passed_over_and_comes_back(self, pair, victim, fate):
        getattr(descendants(pair.process, victim)[0], fate)()
        for seed in range(6):
            assert chat(pair, [user(picture(64, 64, seed), victim)]).usage.completion_tokens
        wait_for(lambda: pair.total("vlm_server:replica_up") == 1)
        assert pair.raw("/health")[0] == 200
        wait_for(lambda: pair.total("vlm_server:replica_up") == 2)
        for seed in range(2):
            chat(pair, [user(picture(70, 70, seed), victim)])
        assert all(each(pair, "vllm:generation_tokens_total"))
        assert len(descendants(pair.process, "vlm_server.engine.process")) == 2

    def test_sigterm_drains_and_leaves_no_process(self, pair):
        processes = descendants(pair.process)
        stream = chat(pair, TEXT, stream=True, **LONG)
        pair.process.terminate()
        wait_for(lambda: pair.raw("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            chat(pair, TEXT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert pair.process.wait(TIMEOUT_SECONDS) == 0
        wait_for(lambda: not any(map(running, processes)), 20)
        sessions = list(RAY_LOGS.glob(f"session_*_{pair.process.pid}"))
        assert len(sessions) == 1  # no second Ray started during the shutdown


class TestJoiningACluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with psutil.Popen([sys.executable, "-c", CLUSTER], **pipes) as head:
            address, variables = json.loads(head.stdout.readline())
            yield head, address, os.environ | variables

    def test_a_model_that_cannot_load_is_one_line(self, cluster, tmp_path):
        head, address, env = cluster
        result = run("serve", tmp_path, "--ray-address", address, "--port", 0, env=env)
        assert result.returncode == 1
        assert result.stderr.splitlines()[-1].startswith("vlm-server: "), result.stderr
        assert tmp_path.name in result.stderr.splitlines()[-1]
        wait_for(lambda: not descendants(head, "ServeReplica"), 60)

    def test_replicas_leave_when_the_front_is_killed(self, cluster, qwen):
        head, address, env = cluster
        with serving(qwen, "--ray-address", address, "--data-parallel-size", 2, env=env) as server:
            assert server.text(TEXT)
            ranks = descendants(head, "vlm_server.engine.process")
            assert len(ranks) == 2
        wait_for(lambda: not any(map(running, ranks)) and not descendants(head, "ServeReplica"), 60)
