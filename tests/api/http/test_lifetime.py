"""Clients that leave, and processes that end."""

import openai
import pytest

from chats import TEXT
from checkpoints import SMOLVLM
from live import running, serving, wait_for

ENDLESS = {"max_tokens": None, "extra_body": {"ignore_eos": True}}


def test_a_client_that_leaves_frees_its_place():
    # Either answer would hold the only place for minutes.
    with serving(SMOLVLM, "--max-num-seqs", 1) as server:
        with server.chat(TEXT, stream=True, **ENDLESS) as stream:
            next(stream)
        assert server.text(TEXT, timeout=30)
        with pytest.raises(openai.APITimeoutError):
            server.chat(TEXT, timeout=1, **ENDLESS)
        assert server.text(TEXT, timeout=30)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dead_rank_fails_open_requests(qwen, ranks):
    with serving(qwen, "--tensor-parallel-size", ranks) as server:
        stream = server.chat(TEXT, stream=True, **ENDLESS)
        next(stream)
        server.process.children()[-1].kill()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert server.raw("/health")[0] == 503
        assert server.raw("/v1/completions", b'{"prompt": "Hi", "stream": true}')[0] == 503


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_no_process_outlives_the_front_end(qwen, ending):
    with serving(qwen, "--tensor-parallel-size", 2) as server:
        children = server.process.children(recursive=True)
        assert children
        getattr(server.process, ending)()
    wait_for(lambda: not any(map(running, children)), 30)
