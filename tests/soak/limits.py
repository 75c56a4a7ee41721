"""Sends eight requests at once at each media limit, to a server set up as for 4 GiB of memory.

It fails if the server's processes together pass 4 GiB, if /health takes 200 ms, or if a request is
neither served nor refused. Arguments choose cases by part of their names.
"""

import contextlib
import http.server
import json
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "support"))
import at_limits
import probe

import checkpoints
from chats import user
from live import head, response, serving

CAP_BYTES, AT_ONCE, MAX_HEALTH_SECONDS, TIMEOUT_SECONDS = 4 << 30, 8, 0.2, 600


class Files(http.server.SimpleHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # the server aborts a download that is too large
            super().handle()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def watching_memory(process):
    """Gives a list of the resident bytes of the process and its children. Kills it past the cap."""
    sizes, is_over = [], threading.Event()

    def watch():
        while not is_over.wait(0.05):
            with contextlib.suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                sizes.append(sum(member.memory_info().rss for member in family))
                if sizes[-1] > CAP_BYTES:
                    process.kill()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        is_over.set()
        watcher.join()


def outcome(server, messages, number):
    """Each request has a salt of its own, so that none is answered from a cache."""
    opening = b'{"max_tokens": 1, "cache_salt": "%d", "messages": ' % number
    with socket.create_connection(server.address, TIMEOUT_SECONDS) as sock:
        with contextlib.suppress(ConnectionError):  # it may be refused before it is sent
            sock.sendall(head("/v1/chat/completions", len(opening) + len(messages) + 1) + opening)
            sock.sendall(messages)
            sock.sendall(b"}")
        status, _, body = response(sock)
    return status, json.loads(body).get("error", {}).get("message", "")[:110]


def passes(server, name, parts):
    messages, began = json.dumps([user(*parts)]).encode(), time.monotonic()
    with (
        probe.probing(server.address) as probes,
        watching_memory(server.process) as sizes,
        ThreadPoolExecutor(AT_ONCE) as clients,
    ):
        outcomes = Counter(clients.map(partial(outcome, server, messages), range(AT_ONCE)))
        time.sleep(1)  # while the server gives the memory back
    slowest = max(took for _, took in probes)
    is_good = (
        {status for status, _ in outcomes} <= {200, 400, 413, 503}
        and {status for status, _ in probes} == {200}
        and slowest < MAX_HEALTH_SECONDS
    )
    seconds, peak = time.monotonic() - began, max(sizes) >> 20
    verdict = "" if is_good else " FAILED"
    print(f"{name}: {seconds:.0f} s, {peak} MiB, /health {1000 * slowest:.0f} ms{verdict}")
    for (status, message), count in outcomes.items():
        print(f"    {count} x {status} {message}", flush=True)
    return is_good


def main(wanted):
    with tempfile.TemporaryDirectory() as folder:
        origin = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder))
        threading.Thread(target=origin.serve_forever, daemon=True).start()
        model = checkpoints.write_qwen(Path(folder), text={"max_position_embeddings": 32_768})
        flags = {
            "--max-queued-bytes": CAP_BYTES // 8,  # the default under such a cap
            "--mm-processor-kwargs": '{"max_pixels": 4194304}',
            "--allowed-media-domains": "127.0.0.1",
            "--allowed-local-media-path": folder,
        }
        cases = at_limits.cases(folder, f"http://127.0.0.1:{origin.server_port}")
        with serving(model, *(word for flag in flags.items() for word in flag)) as server:
            failed = [
                name
                for name, parts in cases.items()
                if any(word in name for word in wanted or [""])
                and not passes(server, name, parts())
            ]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main(sys.argv[1:])
