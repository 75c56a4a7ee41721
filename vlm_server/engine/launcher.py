"""The rank launcher: starts one process for each rank, for both serving and `verify`.

When a rank ends, its peers fail in their next collective. So that their errors do not hide the
cause, a rank does not exit or log when it fails. It sends a `RankFailure` and waits to be killed.
"""

import contextlib
import logging
import os
import select
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from vlm_server.engine import early_rank, ipc
from vlm_server.engine.child import KILL_SECONDS, ChildProcess
from vlm_server.planning.deployment import Deployment
from vlm_server.types.errors import EngineError, StartError

# How long a dying rank's link may stay open after a peer has noticed the loss.
DYING_SECONDS = 1

log = logging.getLogger(__name__)


class RankContext(NamedTuple):
    """What a rank's process gets from the launcher."""

    deployment: Deployment
    rank: int
    link: socket.socket  # for receiving from the launching process
    send: Callable[[object], None]  # sends to that process, and is safe from any thread
    peers: list[socket.socket]  # on rank 0, to each other rank; on the others, to rank 0
    rendezvous_file: str  # for torch.distributed


class RankFailure(NamedTuple):
    error: StartError | EngineError  # for the launcher to raise
    traceback: str = ""  # for the log, if the error was not expected


class RankLauncher:
    def __init__(
        self, deployment: Deployment, module: str, early: ChildProcess | None = None
    ) -> None:
        """Starts `module`, which must call `run_rank`, once for each rank. It does not wait.

        `early` is from `start_early_rank`. It becomes rank 0 if it can, and is killed otherwise.
        """
        self._children: list[ChildProcess] = []
        with contextlib.ExitStack() as inherited:
            rendezvous = inherited.enter_context(tempfile.TemporaryFile()).fileno()
            pairs = [
                [inherited.enter_context(end).fileno() for end in socket.socketpair()]
                for _ in range(deployment.mesh.world_size - 1)
            ]
            peers_by_rank = [[first for first, _ in pairs], *([other] for _, other in pairs)]
            for rank, peers in enumerate(peers_by_rank):
                files = [rendezvous, *peers]
                child = _adopt(early, deployment, files) if early and not rank else None
                child = child or ChildProcess(module, [str(rank)], files, early_rank.RANK_ENV)
                self._children.append(child)
                with contextlib.suppress(ConnectionError):  # `messages` says how the rank ended
                    ipc.send(child.link, deployment)
        self.links = [child.link for child in self._children]
        self.killed = threading.Event()
        self._failure: str | None = None

    def messages(self) -> Generator[tuple[int, Any]]:
        """Yields each message with the rank that sent it.

        Raises EngineError when a rank ends or fails, and StartError if a rank has raised that.
        """
        with selectors.DefaultSelector() as selector:
            for rank, link in enumerate(self.links):
                selector.register(link, selectors.EVENT_READ, rank)
            while True:
                for key, _ in selector.select():
                    yield key.data, self._receive(key.data)

    def disconnect(self, failure: str | None = None) -> None:
        """Makes `messages` raise, with `failure` if given, even in the middle of a message."""
        self._failure = self._failure or failure
        for link in self.links:
            with contextlib.suppress(OSError):  # the link is already closed
                link.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        """Kills all ranks at once. They hold no state that needs saving."""
        self.killed.set()
        for child in self._children:  # stop all first, so that NCCL and gloo log no lost peer
            child.process.send_signal(signal.SIGSTOP)
        for child in self._children:
            child.kill()
        self.disconnect()

    def close(self) -> None:
        """Kills the ranks and closes their links. No thread may still be using a link."""
        self.kill()
        for link in self.links:
            link.close()

    def _receive(self, rank: int) -> Any:
        try:
            message = ipc.receive(self.links[rank])
        except (EOFError, ConnectionError):
            raise EngineError(self._describe_exit(rank)) from None
        if not isinstance(message, RankFailure):
            return message
        if (dead := self._dead_rank()) is not None:
            raise EngineError(self._describe_exit(dead))
        if message.traceback:
            log.error("Rank %d failed\n%s", rank, message.traceback.rstrip())
        raise message.error

    def _dead_rank(self) -> int | None:
        """Returns a rank whose link has closed, or closes within `DYING_SECONDS`."""
        if len(self.links) == 1:
            return None
        descriptors, hangups = [link.fileno() for link in self.links], select.poll()
        for descriptor in descriptors:
            hangups.register(descriptor, select.POLLHUP)
        closed = hangups.poll(DYING_SECONDS * 1000)
        return descriptors.index(closed[0][0]) if closed else None

    def _describe_exit(self, rank: int) -> str:
        if self._failure:
            return self._failure
        try:
            code = self._children[rank].process.wait(KILL_SECONDS)
        except subprocess.TimeoutExpired:
            return f"rank {rank} hung up"
        how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        return f"rank {rank} {how}"


def _adopt(early: ChildProcess, deployment: Deployment, files: list[int]) -> ChildProcess | None:
    needed = deployment.target.environment(0, deployment.mesh.world_size)
    if needed == early_rank.ASSUMED_ENV and early_rank.hand_over(early, files):
        return early
    early.kill()
    return None


def run_rank(main: Callable[[RankContext], None]) -> None:
    """Runs `main` in a process that `RankLauncher` started, and then waits to be killed.

    torch must not be imported before this call: a device's runtime reads its environment
    variables on import.
    """
    rank, link_fd, *inherited = map(int, sys.argv[1:])
    link, sending = socket.socket(fileno=link_fd), threading.Lock()

    def send(message: object) -> None:
        with sending:
            ipc.send(link, message)

    with contextlib.suppress(EOFError, ConnectionError):
        rendezvous_fd, *peer_fds = inherited or early_rank.take_over(link)
        peers = [socket.socket(fileno=fd) for fd in peer_fds]
        deployment: Deployment = ipc.receive(link)
        os.environ.update(deployment.target.environment(rank, deployment.mesh.world_size))
        try:
            main(RankContext(deployment, rank, link, send, peers, f"/dev/fd/{rendezvous_fd}"))
        except (StartError, EngineError) as error:
            send(RankFailure(error))
        except Exception as error:
            # Every open request gets this message, and the exception's text may quote one of them.
            cause = EngineError(f"rank {rank} failed with {type(error).__name__}")
            send(RankFailure(cause, traceback.format_exc()))
        threading.Event().wait()
