"""A replica's server process. It reports its URL, or why it could not start."""

import socket
import sys

from vlm_server.api.cli.serve import serve
from vlm_server.engine import ipc
from vlm_server.settings.logs import log_to_stderr
from vlm_server.types.errors import StartError


def main() -> None:
    link = socket.socket(fileno=int(sys.argv[1]))
    log_to_stderr()
    try:
        serve(ipc.receive(link), lambda url: ipc.send(link, url))
    except StartError as error:
        ipc.send(link, error)


if __name__ == "__main__":
    main()
