import time

from chats import TEXT, picture, user
from live import serving, wait_for


def aborted(server):
    return server.metric("vllm:request_success_total", finished_reason="abort")


def caught_running(server, **options):
    """Returns an open stream whose rank is suspended in the middle of the answer.

    A tiny model can finish before this process gets to suspend it, so it retries.
    """
    (rank,) = server.ranks
    for _ in range(5):
        stream = server.chat(TEXT, stream=True, max_tokens=4000, **options)
        next(stream)
        rank.suspend()
        time.sleep(0.2)  # lets the front end read the rank's last report
        if server.metric("vllm:num_requests_running"):
            return stream
        rank.resume()
        list(stream)
    raise AssertionError("no request was ever counted as running")


def test_counts_follow_the_requests(qwen):
    with serving(qwen) as server:
        chat = [user(picture(320, 96), "Private words")]
        options = {"extra_body": {"ignore_eos": True}}
        reply = server.chat(chat, n=3, temperature=1, **options)
        length = reply.usage.prompt_tokens
        assert len({choice.message.content for choice in reply.choices}) == 3
        right = {
            "vllm:prompt_tokens_total": length,
            "vllm:generation_tokens_total": 24,
            "vllm:time_to_first_token_seconds_count": 3,
            "vllm:inter_token_latency_seconds_count": 21,
            "vllm:request_generation_tokens_sum": 24,
            "vllm:prefix_cache_hits_total": 2 * ((length - 1) // 16 * 16),
            "vllm:mm_cache_queries_total": 3,
            "vllm:mm_cache_hits_total": 2,
            "vllm:num_requests_running": 0,
            "vllm:kv_cache_usage_perc": 0,
        }
        assert {name: server.metric(name) for name in right} == right
        assert server.metric("vllm:request_success_total", finished_reason="length") == 3
        vision = [
            server.metric(f"vlm_server:bucket_{name}_total", graph="vision")
            for name in ("runs", "rows", "padding_rows")
        ]
        assert vision == [1, 120, 136]
        assert server.metric("vlm_server:encoder_seconds_total") > 0
        assert f"{reply.id} length prompt_tokens={length} image_tokens=30" in server.log
        assert "Private" not in server.log

        (rank,) = server.ranks
        with caught_running(server, **options):
            assert server.metric("vllm:num_requests_running") == 1
        assert wait_for(lambda: aborted(server), 30) == 1
        rank.resume()
        with server.chat(TEXT, stream=True, max_tokens=4000, n=40, **options) as stream:
            next(stream)  # more than a batch holds, so some have not begun
        wait_for(lambda: aborted(server) == 41, 30)
        wait_for(lambda: not server.metric("vllm:kv_cache_usage_perc"), 30)
