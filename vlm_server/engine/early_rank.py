"""Starts rank 0 before the settings are read, so that it imports torch while the front end starts.

The command line imports this module first, so it must import little itself.
"""

import importlib
import os
import socket
import sys
from collections.abc import Sequence

from vlm_server.engine.child import ChildProcess
from vlm_server.engine.heap import paused_collection
from vlm_server.settings.target import Target

RANK_MODULE = "vlm_server.engine.process"
# Makes glibc unmap large blocks. Freed pixels and collective buffers would otherwise stay resident.
LEAN_HEAP_ENV = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(4 << 20)}
# By default torch's OpenMP threads spin for milliseconds, and starve each other on a busy machine.
SHORT_SPIN_ENV = {"GOMP_SPINCOUNT": "3000"}
RANK_ENV = SHORT_SPIN_ENV | LEAN_HEAP_ENV
# What an early rank sets before it imports torch. Trainium needs others, and so a new process.
ASSUMED_ENV = Target().environment(rank=0, world=1)
STDOUT, STDERR = 1, 2
MAX_FILES = 253  # the most descriptors that Linux passes in one message


def start_early_rank() -> ChildProcess | None:
    """Returns None if an output stream is closed, because the link would take its descriptor."""
    if sys.stdout is None or sys.stderr is None:
        return None
    return ChildProcess(RANK_MODULE, ["0"], defaults=RANK_ENV)


def hand_over(rank: ChildProcess, files: Sequence[int]) -> bool:
    """Gives an early rank what a new process would inherit. Returns False if the rank has ended."""
    import resource  # clients import this module on Windows, which has none

    try:
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.prlimit(rank.process.pid, resource.RLIMIT_NOFILE, open_files)
        socket.send_fds(rank.link, [b"\0"], [STDOUT, STDERR, *files])
    except OSError:
        return False
    return True


def take_over(link: socket.socket) -> list[int]:
    """Imports torch in an early rank, and then waits for `hand_over` and returns its `files`."""
    os.environ.update(ASSUMED_ENV)
    with paused_collection():
        importlib.import_module("torch")
    _, files, *_ = socket.recv_fds(link, 1, MAX_FILES)
    if not files:
        raise EOFError
    for stream in STDOUT, STDERR:  # the front end has redirected them since it started this rank
        os.dup2(received := files.pop(0), stream)
        os.close(received)
    return files
