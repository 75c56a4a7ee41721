"""A real server in a child process, on a free loopback port, with a key of its own."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from vlm_server.types.errors import StartError

# -P: nothing in the current folder may shadow a module.
COMMAND = [sys.executable, "-P", "-m", "vlm_server.api.cli.main", "serve"]
READY = re.compile(r"Serving .* on (http://\S+)\n")
STOP_SECONDS = 10
LOOPBACK = {"host": "127.0.0.1", "port": 0}
# A private server sets these itself.
ADDRESS_AND_TLS = {*LOOPBACK, "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"}


class Server:
    def __init__(self, settings: dict[str, Any], log: Path) -> None:
        self._log, self._config = log, tempfile.NamedTemporaryFile("w", encoding="utf-8")  # noqa: SIM115
        self.key = secrets.token_urlsafe()
        # It has no TLS, whether the settings or the variables ask for it.
        plain = {name: value for name, value in settings.items() if name not in ADDRESS_AND_TLS}
        variables = {
            k: v for k, v in os.environ.items() if not k.upper().startswith("VLM_SERVER_SSL_")
        }
        json.dump(plain | LOOPBACK | {"api_key": self.key}, self._config, ensure_ascii=False)
        self._config.flush()
        with log.open("wb") as file:
            command = [*COMMAND, "--config", self._config.name]
            self._process = subprocess.Popen(
                command, stdin=DEVNULL, stdout=file, stderr=file, env=variables
            )

    def url(self) -> str:
        """Waits until it serves."""
        while not (ready := READY.search(self.said())):
            if (code := self._process.poll()) is not None:
                last = self.said().strip().rpartition("\n")[2].removeprefix("vlm-server: ")
                raise StartError(f"the server exited with {code}: {last}")
            time.sleep(0.05)
        return ready[1]

    def said(self) -> str:
        return self._log.read_text(errors="replace")

    def stop(self) -> dict[str, Any]:
        """Gives a record of how it went. Its ranks leave with it."""
        began, process, sent = time.monotonic(), self._process, list[str]()
        children = _children(process.pid)
        for how in signal.SIGINT, signal.SIGKILL:
            if process.poll() is None:
                sent.append(how.name)
                process.send_signal(how)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
        self._config.close()
        left = [pid for pid in children if Path(f"/proc/{pid}").exists()]
        seconds = round(time.monotonic() - began, 3)
        return {
            "signals": sent,
            "exit_code": process.poll(),
            "seconds": seconds,
            "left_running": left,
        }


@contextlib.contextmanager
def serving(settings: dict[str, Any]) -> Iterator[Server]:
    """Warnings and errors that it logs while serving are passed on at the end."""
    with tempfile.NamedTemporaryFile() as log:
        server = Server(settings, Path(log.name))
        try:
            yield server
            later = READY.split(server.said(), 1)[-1].splitlines(keepends=True)
            sys.stderr.writelines(line for line in later if " INFO " not in line)
        finally:
            server.stop()


def _children(pid: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has just ended
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found
