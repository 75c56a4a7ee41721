"""Times /health while 500 connections each send a request at once."""

import json
import socket
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
import probe

import checkpoints
from chats import picture, user
from live import head, response, serving

CONNECTIONS, ROUNDS, MAX_HEALTH_SECONDS = 500, 3, 0.2


def request(number):
    """Half of them stream, and a third have a picture of their own."""
    parts = [picture(96, 96, number)] * (number % 3 == 0)
    fields = {"messages": [user(*parts, f"Number {number}")], "stream": number % 2 == 0}
    body = json.dumps(fields | {"max_tokens": 16}).encode()
    return head("/v1/chat/completions", len(body)) + body


def send_at_once(server, requests):
    socks = [socket.create_connection(server.address, 120) for _ in requests]
    for sock, data in zip(socks, requests, strict=True):
        sock.sendall(data)
    for sock in socks:
        with sock:
            status, headers, body = response(sock)
        assert (status == 200 and b'"error"' not in body) or headers["Retry-After"], body
        yield status


def main():
    is_quick = True
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.write_qwen(Path(folder))
        requests = list(map(request, range(ROUNDS * CONNECTIONS)))
        for queue in 1024, 50:
            statuses = Counter()
            with (
                serving(model, "--max-num-queued-reqs", queue) as server,
                probe.probing(server.address) as probes,
            ):
                for first in range(0, len(requests), CONNECTIONS):
                    statuses.update(send_at_once(server, requests[first : first + CONNECTIONS]))
            print(f"A queue of {queue}: {dict(statuses)}; /health, {probe.summary(probes)}")
            is_quick &= all(status == 200 and took < MAX_HEALTH_SECONDS for status, took in probes)
    sys.exit(None if is_quick else f"/health failed, or took {MAX_HEALTH_SECONDS} s or more")


if __name__ == "__main__":
    main()
