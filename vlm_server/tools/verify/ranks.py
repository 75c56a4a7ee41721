"""Runs the probe in one process for each rank, as serving runs the model."""

import contextlib
import os
import select
import socket
import sys
import tempfile

from vlm_server.engine import ipc
from vlm_server.engine.child import ChildProcess
from vlm_server.engine.launcher import SHORT_SPIN_ENV
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify.trace import ForcedAnswer, ProbeResult
from vlm_server.types.errors import EngineError


def probe_on_ranks(deployment: Deployment, forced_answers: list[ForcedAnswer]) -> ProbeResult:
    with contextlib.ExitStack() as stack:
        meeting = stack.enter_context(tempfile.TemporaryFile()).fileno()
        links = []
        for index in range(deployment.mesh.world_size):
            rank = ChildProcess(__name__, [str(index)], [meeting], SHORT_SPIN_ENV)
            links.append(stack.enter_context(rank.link))
            stack.callback(rank.kill)
        try:
            for link in links:
                ipc.send(link, (deployment, forced_answers))
            while True:
                link = select.select(links, [], [])[0][0]
                if isinstance(message := ipc.receive(link), ProbeResult):
                    return message
                raise EngineError(f"rank {links.index(link)} failed: {message}")
        except (EOFError, ConnectionError):
            raise EngineError(f"rank {links.index(link)} died") from None


def main(index: int, link: socket.socket, rendezvous_file: str) -> None:
    deployment, forced_answers = ipc.receive(link)
    os.environ.update(deployment.target.environment(index, deployment.mesh.world_size))
    try:
        from vlm_server.tools.verify.probe import probe  # a runtime reads its variables on import

        probed = probe(deployment, index, rendezvous_file, forced_answers)
        if not index:
            ipc.send(link, probed)
    except Exception as error:  # whatever it is, it goes into the report
        ipc.send(link, f"{type(error).__name__}: {error}")
    link.recv(1)  # leaving now would fail the other ranks


if __name__ == "__main__":
    rank_index, parent, meeting_number = map(int, sys.argv[1:])
    with contextlib.suppress(EOFError, ConnectionError):
        main(rank_index, socket.socket(fileno=parent), f"/dev/fd/{meeting_number}")
