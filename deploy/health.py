"""The Docker image's health check, which requests /health.

It takes the host, port and TLS settings from the server's command line, so it needs no
configuration of its own.
"""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

from vlm_server.api.cli import flags, main

SECONDS = 5
LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def check(process: str = "1") -> None:
    words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")[:-1]
    given = words[words.index("serve") :] if "serve" in words else ["serve"]
    settings = flags.read_settings(main.parse(given))
    host = LOOPBACK.get(settings.host, settings.host)
    connection = HTTPConnection(host, settings.port, SECONDS)
    if settings.ssl_certfile:
        context = ssl.create_default_context()
        # Skip verification: the certificate names the public host, and nothing secret is sent.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(host, settings.port, timeout=SECONDS, context=context)
    try:
        connection.request("GET", "/health")
        status = connection.getresponse().status
    except OSError as error:
        sys.exit(f"{host}:{settings.port}: {error}")
    if status != 200:
        sys.exit(f"/health answered with status {status}")


if __name__ == "__main__":
    check(*sys.argv[1:])
