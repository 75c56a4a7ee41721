"""A real server in a child process, on a free loopback port."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_server.types.errors import StartError

# -P: nothing in the current folder may shadow a module.
COMMAND = [sys.executable, "-P", "-m", "vlm_server.api.cli.main", "serve"]
READY = re.compile(r"Serving .* on (http://\S+)\n")


@contextlib.contextmanager
def serving(settings: dict[str, Any]) -> Iterator[str]:
    """Gives its URL. Warnings and errors that it logs while serving are passed on at the end."""
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "settings.json"), Path(folder, "log")
        given = settings | {"host": "127.0.0.1", "port": 0}
        config.write_text(json.dumps(given, ensure_ascii=False), "utf-8")
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*COMMAND, "--config", config], stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        try:
            while not (ready := READY.search(_read(log))):
                if process.poll() is not None:
                    last = _read(log).strip().rpartition("\n")[2].removeprefix("vlm-server: ")
                    raise StartError(f"the server exited with {process.returncode}: {last}")
                time.sleep(0.05)
            yield ready[1]
            later = _read(log)[ready.end() :].splitlines(keepends=True)
            sys.stderr.writelines(line for line in later if " INFO " not in line)
        finally:
            process.kill()  # it holds nothing that needs saving, and its ranks leave with it
            process.wait()


def _read(log: Path) -> str:
    return log.read_text(errors="replace")
