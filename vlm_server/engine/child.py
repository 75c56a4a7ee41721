"""A process of our own, which lives no longer than the one that started it."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

KILL_SECONDS = 5  # a process that is stuck in a driver does not die


class Child:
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
        with far_end:
            self.process = subprocess.Popen(
                # -P: nothing in the current folder may shadow a module.
                [sys.executable, "-P", "-m", module, *words, *map(str, [far_end.fileno(), *files])],
                pass_fds=[far_end.fileno(), *files],
                env={**(defaults or {}), **os.environ},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
            )

    def kill(self) -> None:
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(KILL_SECONDS)


def follow_parent(link: socket.socket) -> None:
    """Ends this process with its parent, whatever it is in the middle of, and no sooner."""

    def exit_on_hang_up() -> None:
        hang_up = select.poll()
        hang_up.register(link, select.POLLHUP)
        hang_up.poll()
        os._exit(0)

    # systemd sends it to every process of a service, and the parent needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=exit_on_hang_up, daemon=True).start()
