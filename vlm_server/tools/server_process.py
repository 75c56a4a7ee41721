"""Runs a server in a child process, for chat, batch, bench, profile and each replica."""

import contextlib
import logging
import secrets
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

from vlm_server.engine import ipc
from vlm_server.engine.child import ChildProcess
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

STOP_SECONDS = 10
ADDRESS_AND_TLS = {"host", "port", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"}
ONE_ENGINE = {"data_parallel_size": 1, "ray_address": None}

log = logging.getLogger(__name__)


class Launch(NamedTuple):
    """The first message to the child, which answers with its URL or a StartError."""

    settings: Settings
    log_file: Path | None
    log_requests: bool


class ServerProcess:
    """A server on a free port, without TLS. It dies with this process, however that ends."""

    def __init__(
        self,
        settings: Settings,
        *,
        host: str = "127.0.0.1",
        key: str | None = None,
        log_file: Path | None = None,
        log_requests: bool = True,
    ) -> None:
        """Starts the server without waiting for it. Without `log_file`, it logs to our stderr.

        It always wants an API key, by default a random one, since other users can reach the port.
        """
        self.key = key or secrets.token_urlsafe()
        private = {name: Settings.model_fields[name].default for name in ADDRESS_AND_TLS}
        private |= {"host": host, "port": 0, "api_key": self.key}
        self._log_file, self._is_serving = log_file, False
        if log_file:
            log_file.touch()
        self._child = ChildProcess("vlm_server.api.cli.child_server")
        launch = Launch(settings.model_copy(update=private), log_file, log_requests)
        ipc.send(self._child.link, launch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_serving(self) -> str:
        """Returns the server's URL, or raises the cause of its failure. Call it only once."""
        try:
            answer: str | StartError = ipc.receive(self._child.link)
        except (EOFError, ConnectionError):
            cause = f"the server exited with status {self._child.process.wait()} while starting"
            logged = self._log_file.read_text(errors="replace").strip() if self._log_file else ""
            raise StartError(": ".join([cause, *logged.splitlines()[-1:]])) from None
        if isinstance(answer, StartError):
            self._wait_for_exit()
            raise answer
        self._is_serving = True
        return answer

    def stop(self) -> dict[str, Any]:
        """Ends the server and its ranks without draining, and returns a record of how it went."""
        began, process, sent = time.monotonic(), self._child.process, list[str]()
        children = _children(process.pid)
        # A server that is still starting would answer SIGINT with a traceback.
        for number in signal.SIGINT if self._is_serving else signal.SIGTERM, signal.SIGKILL:
            if process.poll() is None:
                sent.append(number.name)
                process.send_signal(number)
                self._wait_for_exit()
        self.kill()
        return {
            "signals": sent,
            "exit_code": process.poll(),
            "seconds": round(time.monotonic() - began, 3),
            "left_running": [pid for pid in children if Path(f"/proc/{pid}").exists()],
        }

    def kill(self) -> None:
        self._child.kill()
        self._child.link.close()

    def _wait_for_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.process.wait(STOP_SECONDS)


def without_replicas(settings: Settings) -> Settings:
    """Returns the settings for one engine, with a warning if they asked for replicas."""
    if settings.data_parallel_size > 1 or settings.ray_address:
        log.warning("Only serve and bench run replicas; this command runs one engine")
    return settings.model_copy(update=ONE_ENGINE)


def _children(pid: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # the process has just ended
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found
