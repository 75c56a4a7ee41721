"""Worker processes for native code that a request could crash or keep busy for ever.

A thread cannot be killed, and its crash would end the server. PDFium can take any length of time on
a small file, and llguidance overflows its stack on a long chain of rules.
"""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from vlm_server.engine import ipc
from vlm_server.engine.child import ChildProcess, ignore_sigterm
from vlm_server.types.errors import EngineError

SECONDS = 20
POLL_SECONDS = 0.25
EXIT_SECONDS = 1
OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")  # Windows lacks some
MEMORY_BYTES = 2 << 30
STACK_BYTES = 4 << 20  # smaller than the engine's stack, so a grammar that passes is safe there
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}

Result = TypeVar("Result")


class WorkerError(Exception):
    """A worker timed out or crashed. The message completes a sentence such as "the file ..."."""


class WorkerPool:
    """Starts workers on demand, one for each concurrent call, and reuses idle ones."""

    def __init__(self, *makers: Callable[[], object], memory_bytes: int = MEMORY_BYTES) -> None:
        """Each worker calls `makers` once, and passes their results first to every function."""
        self._makers, self._memory_bytes = makers, memory_bytes
        self._idle: queue.LifoQueue[ChildProcess] = queue.LifoQueue()
        self._all: set[ChildProcess] = set()

    def call(
        self, check: Callable[[], None], function: Callable[..., Result], *args: Any
    ) -> Result:
        """Runs `function` in a worker. `check` is polled, and kills the worker if it raises."""
        check()
        worker = (idle := self._take_idle()) or self._start()
        try:
            if not idle:
                ipc.send(worker.link, self._makers)
            ipc.send(worker.link, (function, args))
            deadline = time.monotonic() + SECONDS
            while not ipc.readable(worker.link, POLL_SECONDS):
                check()
                if time.monotonic() > deadline:
                    raise WorkerError(f"takes more than {SECONDS} s to process")
            result: Result | Exception = ipc.receive(worker.link)
        except BaseException as error:
            was_killed = isinstance(error, EOFError | ConnectionError) and _was_killed(worker)
            self._end(worker)
            if was_killed:
                raise EngineError("a worker process was killed; try again") from None
            if isinstance(error, EOFError | OSError):
                raise WorkerError("is too large or too deeply nested to process") from None
            raise
        self._idle.put(worker)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        for worker in list(self._all):
            self._end(worker)

    def _take_idle(self) -> ChildProcess | None:
        with contextlib.suppress(queue.Empty):
            while (worker := self._idle.get_nowait()).process.poll() is not None:
                self._end(worker)
            return worker
        return None

    def _start(self) -> ChildProcess:
        worker = ChildProcess(__name__, [str(self._memory_bytes)], defaults=ONE_THREAD, quiet=True)
        self._all.add(worker)
        worker.link.settimeout(SECONDS)
        return worker

    def _end(self, worker: ChildProcess) -> None:
        self._all.discard(worker)
        worker.kill()
        worker.link.close()


def _was_killed(worker: ChildProcess) -> bool:
    """Whether an operator or the OOM killer ended the worker, rather than a crash on its input."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return -worker.process.wait(EXIT_SECONDS) in [signal.Signals[s] for s in OUTSIDE_SIGNALS]
    return False


def serve(link: socket.socket) -> None:
    try:
        context = tuple(make() for make in ipc.receive(link))
        while True:
            ipc.send(link, _outcome(context, *ipc.receive(link)))
    finally:
        os._exit(1)


def _outcome(context: tuple[Any, ...], function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return function(*context, *args)
    except (ValueError, MemoryError) as error:
        return error
    except Exception as error:  # unpickling its class would import the library in the caller
        return RuntimeError(str(error))


if __name__ == "__main__":
    import resource  # clients import this module on Windows, which has none

    memory_bytes, link_number = map(int, sys.argv[1:])
    for kind, limit in (resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_CORE, 0):
        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (limit, limit))
    ignore_sigterm()
    caller = socket.socket(fileno=link_number)
    threading.stack_size(STACK_BYTES)
    (server := threading.Thread(target=serve, args=[caller])).start()
    server.join()
