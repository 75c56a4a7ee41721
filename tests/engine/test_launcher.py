"""The rank launcher, with a small module in place of a model."""

import contextlib

import pytest

from rig import deploy
from vlm_server.engine import ipc
from vlm_server.engine.launcher import RankLauncher
from vlm_server.types.errors import EngineError

RANK = """
import sys
from vlm_server.engine import ipc
from vlm_server.engine.launcher import run_rank

def main(context):
    for peer in context.peers:
        ipc.send(peer, context.rank)
    peers = [ipc.receive(peer) for peer in context.peers]
    ipc.send(context.link, (peers, "torch" in sys.modules))
    sys.exit(ipc.receive(context.link))

run_rank(main)
"""


def test_ranks_reach_their_peers_and_an_exit_is_reported(qwen, tmp_path, monkeypatch):
    (tmp_path / "toy_rank.py").write_text(RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with contextlib.closing(RankLauncher(deploy(qwen, world_size=3), "toy_rank")) as ranks:
        messages = ranks.messages()
        greetings = dict(next(messages) for _ in range(3))
        assert greetings == {0: ([1, 2], False), 1: ([0], False), 2: ([0], False)}
        ipc.send(ranks.links[2], 7)
        with pytest.raises(EngineError, match="rank 2 exited with 7"):
            next(messages)
