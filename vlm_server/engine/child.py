"""A process of our own, which lives no longer than the one that started it."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

KILL_SECONDS = 5  # a process that is stuck in a driver does not die


class ChildProcess:
    def __init__(
        self,
        module: str,
        words: Sequence[str] = (),
        files: Sequence[int] = (),
        defaults: Mapping[str, str] | None = None,
        quiet: bool = False,
    ) -> None:
        """Its arguments are `words`, its end of `link`, and `files`. `defaults` are variables."""
        self.link, far_end = socket.socketpair()
        self._lifeline, watched = socket.socketpair()
        with far_end, watched:
            self.process = subprocess.Popen(
                # -P: nothing in the current folder may shadow a module.
                [sys.executable, "-P", "-m", module, *words, *map(str, [far_end.fileno(), *files])],
                pass_fds=[far_end.fileno(), watched.fileno(), *files],
                env={**(defaults or {}), **os.environ},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
            )
            # When our end closes, the system kills the child's group. The child need not be able
            # to run for that: it may be stopped, or stuck with the GIL.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -self.process.pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)

    def kill(self) -> None:
        self._lifeline.close()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(KILL_SECONDS)


def ignore_sigterm() -> None:
    """systemd sends it to every process of a service, and the parent needs this one to drain."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
