"""A log that is read late, never, or no longer."""

import contextlib
import fcntl
import os
import pty
import re
import subprocess
import sys

import pytest

from chats import TEXT
from live import COMMAND, Server
from vlm_server.api.cli.log_relay import MAX_BACKLOG_BYTES

# A child writes the lines, as a rank or a native library would.
PROGRAM = """
import os, subprocess, sys
from vlm_server.api.cli.log_relay import LogRelay

relay = LogRelay()
subprocess.run(["seq", "--format", "%0100g", sys.argv[1]], stdout=2)
os.close(int(sys.argv[2]))
sys.stdin.read()
with relay.progress_bars():
    is_terminal = sys.stderr.isatty()
sys.exit(f"last words {is_terminal}")
"""


@contextlib.contextmanager
def after_writing(count, stderr=subprocess.PIPE):
    done, signal = os.pipe()
    words = [sys.executable, "-c", PROGRAM, str(count), str(signal)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stderr=stderr, pass_fds=[signal]) as one:
        os.close(signal)
        with os.fdopen(done) as waiting:
            waiting.read()
        yield one


def test_a_late_reader_gets_every_line():
    with after_writing(5000) as process:
        *lines, last = process.communicate(timeout=30)[1].splitlines()
    assert (list(map(int, lines)), last) == (list(range(1, 5001)), b"last words False")


def test_dropped_lines_are_counted_where_they_are_missing():
    with after_writing(100_000) as process:
        log = process.communicate(timeout=30)[1]
    assert len(log) < MAX_BACKLOG_BYTES
    expected = 1
    for line in log.splitlines()[:-1]:
        if dropped := re.search(rb"WARNING (\d+) log lines were dropped", line):
            expected += int(dropped[1])
        else:
            assert int(line) == expected
            expected += 1
    assert expected == 100_001


def test_a_terminal_still_shows_progress_bars():
    screen, terminal = pty.openpty()
    with after_writing(0, terminal) as process:
        process.communicate(timeout=30)
    assert os.read(screen, 999).strip() == b"last words True"
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("reader", ["stalls", pytest.param("leaves", marks=pytest.mark.slow)])
def test_the_server_serves_and_stops_without_a_reader(qwen, reader):
    words = [COMMAND, "serve", qwen, "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if " Serving " in line)
            server = Server(None, None, ready.split()[-1])
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            if reader == "leaves":
                process.stderr.close()
            for _ in range(600):  # more than a pipe of the usual size holds
                assert server.raw("/tokenize", b"[]")[0] == 400
            assert server.raw("/health")[0] == 200
            assert server.text(TEXT)
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
