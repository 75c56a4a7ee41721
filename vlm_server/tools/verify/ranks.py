"""Runs the probe in one process for each rank, as serving runs the model."""

import contextlib
import os
import select
import socket
import sys
import tempfile

from vlm_server.engine import wire
from vlm_server.engine.child import Child
from vlm_server.engine.world import BRIEF_SPINS
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify.trace import Probed, Script
from vlm_server.types.errors import EngineError


def probe_on_ranks(deployment: Deployment, scripts: list[Script]) -> Probed:
    with contextlib.ExitStack() as stack:
        meeting = stack.enter_context(tempfile.TemporaryFile()).fileno()
        links = []
        for index in range(deployment.mesh.world):
            rank = Child(__name__, [str(index)], [meeting], BRIEF_SPINS)
            links.append(stack.enter_context(rank.link))
            stack.callback(rank.kill)
        try:
            for link in links:
                wire.send(link, (deployment, scripts))
            while True:
                link = select.select(links, [], [])[0][0]
                if isinstance(message := wire.receive(link), Probed):
                    return message
                raise EngineError(f"rank {links.index(link)} failed: {message}")
        except (EOFError, ConnectionError):
            raise EngineError(f"rank {links.index(link)} died") from None


def main(index: int, link: socket.socket, meeting_file: str) -> None:
    deployment, scripts = wire.receive(link)
    os.environ.update(deployment.target.environment(index, deployment.mesh.world))
    try:
        from vlm_server.tools.verify.probe import probe  # a runtime reads its variables on import

        probed = probe(deployment, index, meeting_file, scripts)
        if not index:
            wire.send(link, probed)
    except Exception as error:  # whatever it is, it goes into the report
        wire.send(link, f"{type(error).__name__}: {error}")
    link.recv(1)  # leaving now would fail the other ranks


if __name__ == "__main__":
    rank_index, parent, meeting_number = map(int, sys.argv[1:])
    with contextlib.suppress(EOFError, ConnectionError):
        main(rank_index, socket.socket(fileno=parent), f"/dev/fd/{meeting_number}")
