"""Starts and stops the ranks' processes."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator
from typing import Any

from vlm_server.engine import wire
from vlm_server.families.deployment import Deployment
from vlm_server.types.errors import EngineError, StartError

# -P: nothing in the current folder may shadow a module.
COMMAND = [sys.executable, "-P", "-m", "vlm_server.engine.process"]
# Pixels and the collectives' buffers would otherwise stay behind as holes in glibc's heap.
LEAN_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(4 << 20)}
# torch's threads would spin for milliseconds, and starve one another on a busy machine.
BRIEF_SPINS = {"GOMP_SPINCOUNT": "3000"}


class World:
    def __init__(self, deployment: Deployment) -> None:
        """The ranks load the model while the caller goes on."""
        self.links: list[socket.socket] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        with contextlib.ExitStack() as theirs:
            meeting = theirs.enter_context(tempfile.TemporaryFile()).fileno()
            pairs = [
                [theirs.enter_context(end).fileno() for end in socket.socketpair()]
                for _ in range(deployment.mesh.world - 1)
            ]
            for peers in [[first for first, _ in pairs], *([other] for _, other in pairs)]:
                link, far_end = socket.socketpair()
                self._spawn([meeting, theirs.enter_context(far_end).fileno(), *peers])
                link.sendall(wire.frame(deployment))
                self.links.append(link)

    def wait_until_loaded(self) -> None:
        try:
            with contextlib.closing(self.messages()) as messages:
                for _ in self.links:
                    if failure := next(messages):
                        raise failure
        except EngineError as error:
            raise StartError(f"{error} while starting") from None

    def messages(self) -> Generator[Any]:
        """Whatever the ranks say. Raises when one of them has ended."""
        with selectors.DefaultSelector() as selector:
            for rank, link in enumerate(self.links):
                selector.register(link, selectors.EVENT_READ, rank)
            while True:
                rank = selector.select()[0][0].data
                try:
                    yield wire.receive(self.links[rank])
                except (EOFError, ConnectionError):
                    code = self._processes[rank].wait()
                    how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
                    raise EngineError(f"rank {rank} {how}") from None

    def kill(self) -> None:
        """The ranks hold nothing that needs saving."""
        for process in self._processes:
            process.send_signal(signal.SIGSTOP)  # or the last ones would report the first as lost
        for process in self._processes:
            process.kill()
            process.wait()

    def _spawn(self, files: list[int]) -> None:
        process = subprocess.Popen(
            [*COMMAND, str(len(self._processes)), *map(str, files)],
            pass_fds=files,
            env=BRIEF_SPINS | LEAN_HEAP | os.environ,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the front end, which then ends the ranks
        )
        self._processes.append(process)
