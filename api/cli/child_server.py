"""The program that a ServerProcess runs. It serves, and reports its URL or its failure to start."""

import logging
import os
import socket
import sys

from vlm_server.engine import ipc
from vlm_server.engine.early_rank import start_early_rank
from vlm_server.engine.heap import paused_collection
from vlm_server.settings.logs import log_to_stderr
from vlm_server.tools.server_process import Launch
from vlm_server.types.errors import StartError


def main() -> None:
    sock = socket.socket(fileno=int(sys.argv[1]))
    launch: Launch = ipc.receive(sock)
    if launch.log_file:
        with launch.log_file.open("wb") as file:
            for stream in sys.stdout, sys.stderr:
                os.dup2(file.fileno(), stream.fileno())
    log_to_stderr()
    early_rank = start_early_rank()
    # Imported after the redirection, so that output during the import reaches the log file.
    with paused_collection():
        from vlm_server.api.cli.serve import serve

    def announce(url: str) -> None:
        if not launch.log_requests:
            logging.getLogger("vlm_server").setLevel(logging.WARNING)
        ipc.send(sock, url)

    try:
        serve(launch.settings, announce, early_rank)
    except StartError as error:
        ipc.send(sock, StartError(str(error)))  # a subclass may not survive pickling
        sys.exit(f"vlm-server: {error}" if launch.log_file else 1)


if __name__ == "__main__":
    main()
