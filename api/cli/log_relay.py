"""A process between the server and its standard error, so that no write to the log ever blocks.

The ranks and native libraries write to the same descriptor, some while they hold the GIL, so a
thread in the server could not do this. The file runs as a script, with the standard library alone.
"""

import atexit
import collections
import contextlib
import io
import os
import select
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

STDIN, STDOUT, STDERR = 0, 1, 2
MAX_BACKLOG_BYTES = 4 << 20
BLOCK_BYTES = 64 << 10
LINE_OVERHEAD_BYTES = 64  # estimated memory of a queued line, beyond its text
FLUSH_SECONDS = 2  # how long the log's reader has to take the last lines at exit


class LogRelay:
    """Redirects this process's output, and that of its later children, until the process ends."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._terminal = None
        if sys.stderr is None or stat.S_ISREG(os.fstat(STDERR).st_mode):
            return  # writes to a regular file do not block
        if os.isatty(STDERR):
            self._terminal = os.fdopen(os.dup(STDERR), "w", 1, sys.stderr.encoding, "replace")
        source, sink = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(source)],
            # The relay stops when this pipe closes, which it does however this process ends.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[source],
            # Ctrl-C must not end the relay before it has written the server's last lines.
            start_new_session=True,
        )
        for descriptor in STDOUT, STDERR:
            os.dup2(sink, descriptor)
        os.close(source)
        os.close(sink)
        atexit.register(self.close)

    @contextlib.contextmanager
    def progress_bars(self) -> Iterator[None]:
        """Points sys.stderr at the terminal, because downloads show progress only on a terminal."""
        with contextlib.redirect_stderr(self._terminal or sys.stderr):
            yield

    def close(self) -> None:
        """Waits until the reader has every line, or has had FLUSH_SECONDS to take them."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=2 * FLUSH_SECONDS)


class Backlog:
    """A bounded queue of log lines. When it is full, the oldest lines are dropped."""

    def __init__(self) -> None:
        self._lines = collections.deque[bytes]()
        self._bytes = self._dropped = 0
        self._changed = threading.Condition()

    def put(self, line: bytes) -> None:
        with self._changed:
            self._lines.append(line)
            self._bytes += len(line) + LINE_OVERHEAD_BYTES
            while self._bytes > MAX_BACKLOG_BYTES:
                self._pop()
                self._dropped += 1
            self._changed.notify()

    def take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            if not self._dropped:
                return self._pop()
            count, self._dropped = self._dropped, 0
        notice = f"WARNING {count} log lines were dropped, because the log was not read in time"
        return f"{time.strftime('%H:%M:%S')} {notice}\n".encode()

    def _pop(self) -> bytes:
        line = self._lines.popleft()
        self._bytes -= len(line) + LINE_OVERHEAD_BYTES
        return line


def _read_lines(source: int) -> Iterator[bytes]:
    """Yields log lines until the server has exited and the pipe is empty.

    It does not wait for the pipe to close, because the server's children may keep it open.
    """
    rest = b""
    while source in select.select([source, STDIN], [], [])[0]:
        if not (block := os.read(source, BLOCK_BYTES)):
            break
        lines = io.BytesIO(rest + block).readlines()
        is_whole = lines[-1].endswith(b"\n") or len(lines[-1]) >= BLOCK_BYTES
        rest = b"" if is_whole else lines.pop()
        yield from lines
    if rest:
        yield rest


def _write_lines(backlog: Backlog) -> None:
    """Writes lines from the backlog to stderr, until an empty one marks the end."""
    while line := backlog.take():
        while line:
            try:
                line = line[os.write(STDERR, line) :]
            except BlockingIOError:  # whoever shares the descriptor can make it non-blocking
                select.select([], [STDERR], [])
            except OSError:  # the reader has gone
                break


def _relay(source: int) -> None:
    # Ignore SIGTERM, which systemd sends to every process of a service, to relay the last lines.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    backlog = Backlog()
    writer = threading.Thread(target=_write_lines, args=[backlog], daemon=True)
    writer.start()
    for line in _read_lines(source):
        backlog.put(line)
    backlog.put(b"")
    writer.join(FLUSH_SECONDS)


if __name__ == "__main__":
    _relay(int(sys.argv[1]))
