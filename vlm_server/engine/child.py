"""Starts a Python child process that is killed when its parent ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

KILL_SECONDS = 5  # how long to wait for a killed process; one stuck in a driver never exits


class ChildProcess:
    """A module run with `python -m`, and a socket to it (`link`) for `ipc.py`'s messages."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str] = (),
        files: Sequence[int] = (),
        defaults: Mapping[str, str] | None = None,
        quiet: bool = False,
    ) -> None:
        """The child gets `arguments`, then the descriptor of its end of `link`, then `files`.

        `defaults` are environment variables that apply unless already set. `quiet` drops stderr.
        """
        import fcntl  # clients import this module on Windows, which has none

        self.link, far_end = socket.socketpair()
        self._lifeline, watched = socket.socketpair()
        with far_end, watched:
            descriptors = map(str, [far_end.fileno(), *files])
            self.process = subprocess.Popen(
                # -P: keeps files in the current folder from shadowing modules.
                [sys.executable, "-P", "-m", module, *arguments, *descriptors],
                pass_fds=[far_end.fileno(), watched.fileno(), *files],
                env={**(defaults or {}), **os.environ},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                start_new_session=True,  # Ctrl-C reaches only the parent, which ends its children
            )
            # When the parent's end of the lifeline closes, Linux sends SIGKILL to the child's
            # process group. This works even if the child is stopped, or stuck holding the GIL.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -self.process.pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)

    def kill(self) -> None:
        self._lifeline.close()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(KILL_SECONDS)


def ignore_sigterm() -> None:
    """Keeps a child alive while its parent drains: systemd sends SIGTERM to every process."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
