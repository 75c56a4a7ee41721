"""The rank launcher, with a small module in place of a model."""

import contextlib
from dataclasses import replace
from functools import partial

import pytest

from rig import deploy
from vlm_server.engine import early_rank, ipc, launcher
from vlm_server.engine.launcher import RankLauncher
from vlm_server.settings.target import Target
from vlm_server.types.errors import EngineError

RANK = """
import sys
from vlm_server.engine import ipc
from vlm_server.engine.launcher import run_rank

def main(context):
    for peer in context.peers:
        ipc.send(peer, context.rank)
    peers = [ipc.receive(peer) for peer in context.peers]
    sys.stderr.write(f"rank {context.rank}\\n")
    context.send((peers, "torch" in sys.modules))
    sys.exit(ipc.receive(context.link))

run_rank(main)
"""
# Rank 0 notices the loss of rank 1 before rank 1's link closes.
DYING_RANK = """
import os, time
from vlm_server.engine import ipc
from vlm_server.engine.launcher import run_rank

def main(context):
    if context.rank == 0:
        ipc.receive(context.peers[0])
    context.peers[0].close()
    time.sleep(0.5)
    os._exit(7)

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


def test_a_failure_is_put_down_to_a_peer_that_is_dying(qwen, tmp_path, monkeypatch, caplog):
    (tmp_path / "toy_rank.py").write_text(DYING_RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(launcher, "DYING_SECONDS", 30)
    ranks = RankLauncher(deploy(qwen, world_size=2), "toy_rank")
    with contextlib.closing(ranks), pytest.raises(EngineError, match="rank 1 exited with 7"):
        next(ranks.messages())
    assert "Traceback" not in caplog.text


def test_a_rank_that_is_killed_before_its_first_message_is_reported(qwen, monkeypatch):
    def killed_child(*arguments):
        child = early_rank.ChildProcess(*arguments)
        child.kill()
        return child

    monkeypatch.setattr(launcher, "ChildProcess", killed_child)
    ranks = RankLauncher(deploy(qwen), early_rank.RANK_MODULE)
    with contextlib.closing(ranks), pytest.raises(EngineError, match="rank 0 was killed"):
        next(ranks.messages())


@pytest.fixture
def early(tmp_path, monkeypatch):
    """An early rank. Its torch is an empty module, and its first stderr is /dev/null."""
    (tmp_path / "toy_rank.py").write_text(RANK)
    (tmp_path / "torch.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(early_rank, "RANK_MODULE", "toy_rank")
    monkeypatch.setattr(early_rank, "ChildProcess", partial(early_rank.ChildProcess, quiet=True))
    rank = early_rank.start_early_rank()
    yield rank
    rank.kill()


def test_an_early_rank_becomes_rank_0_with_its_peers_and_the_current_log(qwen, early, capfd):
    with contextlib.closing(RankLauncher(deploy(qwen, world_size=2), "toy_rank", early)) as ranks:
        messages = ranks.messages()
        assert dict(next(messages) for _ in range(2)) == {0: ([1], True), 1: ([0], False)}
    assert "rank 0" in capfd.readouterr().err


@pytest.mark.parametrize("device", ["cpu", "neuron"])
def test_an_early_rank_is_replaced_if_it_has_ended_or_the_device_is_trainium(qwen, early, device):
    if device == "cpu":
        early.kill()
    deployment = replace(deploy(qwen), target=Target(device))
    with contextlib.closing(RankLauncher(deployment, "toy_rank", early)) as ranks:
        assert next(ranks.messages()) == (0, ([], False))
        assert early.process.poll() is not None
