"""Starts, watches and stops the ranks' processes."""

import contextlib
import selectors
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Generator
from typing import Any

from vlm_server.engine import ipc
from vlm_server.engine.child import KILL_SECONDS, ChildProcess
from vlm_server.engine.watchdog import BEAT_SECONDS, Beat
from vlm_server.planning.deployment import Deployment
from vlm_server.types.errors import EngineError, StartError

# Pixels and the collectives' buffers would otherwise stay behind as holes in glibc's heap.
LEAN_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(4 << 20)}
# torch's threads would spin for milliseconds, and starve one another on a busy machine.
SHORT_SPIN_ENV = {"GOMP_SPINCOUNT": "3000"}


class RankLauncher:
    def __init__(self, deployment: Deployment) -> None:
        """The ranks load the model while the caller goes on."""
        self._ranks: list[ChildProcess] = []
        with contextlib.ExitStack() as theirs:
            meeting = theirs.enter_context(tempfile.TemporaryFile()).fileno()
            pairs = [
                [theirs.enter_context(end).fileno() for end in socket.socketpair()]
                for _ in range(deployment.mesh.world_size - 1)
            ]
            for peers in [[first for first, _ in pairs], *([other] for _, other in pairs)]:
                index, files = str(len(self._ranks)), [meeting, *peers]
                rank = ChildProcess(
                    "vlm_server.engine.process", [index], files, SHORT_SPIN_ENV | LEAN_HEAP
                )
                self._ranks.append(rank)
                ipc.send(rank.link, deployment)
        self.links = [rank.link for rank in self._ranks]
        self._silences = [0.0 for _ in self._ranks]
        self._overdue = 0.0
        self._hang: str | None = None
        self._killed = threading.Event()

    def wait_until_loaded(self) -> None:
        """It has no deadline: compiling can take hours."""
        try:
            with contextlib.closing(self.messages()) as messages:
                for _ in self.links:
                    if failure := next(messages):
                        raise failure
        except EngineError as error:
            raise StartError(f"{error} while starting") from None

    def watch(self, patience: float) -> None:
        """From now on, `messages` also raises when a rank has hung for so many seconds."""
        threading.Thread(target=self._watch, args=[patience], name="watch", daemon=True).start()

    def messages(self) -> Generator[Any]:
        """Whatever the ranks say. Raises when one of them has ended."""
        with selectors.DefaultSelector() as selector:
            for rank, link in enumerate(self.links):
                selector.register(link, selectors.EVENT_READ, rank)
            while True:
                for key, _ in selector.select():
                    if not isinstance(message := self._receive(key.data), Beat):
                        yield message
                    elif not key.data:
                        self._overdue = message.overdue_seconds

    def kill(self) -> None:
        """The ranks hold nothing that needs saving."""
        self._killed.set()
        for rank in self._ranks:  # or the last ones would report the first as lost
            rank.process.send_signal(signal.SIGSTOP)
        for rank in self._ranks:
            rank.kill()
        self._hang_up()

    def _receive(self, rank: int) -> Any:
        try:
            message = ipc.receive(self.links[rank])
        except (EOFError, ConnectionError):
            raise EngineError(self._hang or self._fate(rank)) from None
        self._silences[rank] = 0
        return message

    def _fate(self, rank: int) -> str:
        try:
            code = self._ranks[rank].process.wait(KILL_SECONDS)
        except subprocess.TimeoutExpired:
            return f"rank {rank} hung up"
        return f"rank {rank} " + (
            f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        )

    def _watch(self, patience: float) -> None:
        while not self._hang:
            if self._killed.wait(BEAT_SECONDS):
                return
            for rank in range(len(self._ranks)):
                self._silences[rank] += BEAT_SECONDS
            if (silence := max(silences := self._silences[:])) > patience:
                self._hang = (
                    f"rank {silences.index(silence)} hung, and was silent for {patience:g} s"
                )
            elif self._overdue > patience:
                self._hang = f"a step hung, and was {patience:g} s overdue"
        self._hang_up()

    def _hang_up(self) -> None:
        """Wakes whoever waits on a link, even in the middle of a message."""
        for link in self.links:
            with contextlib.suppress(OSError):  # it is closed
                link.shutdown(socket.SHUT_RDWR)
