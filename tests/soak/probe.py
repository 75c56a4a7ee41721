"""Times /health from a process of its own, which the load's event loop cannot hold up."""

import contextlib
import http.client
import multiprocessing
import time


@contextlib.contextmanager
def probing(address):
    """Gives a list, which holds each probe's status and seconds once the block has ended."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_probe, args=(address, theirs), daemon=True)
    process.start()
    probes = []
    try:
        yield probes
        ours.send("stop")
        probes += ours.recv()
    finally:
        process.kill()
        process.join()


def summary(probes):
    times = sorted(1000 * seconds for _, seconds in probes)
    median, high = times[len(times) // 2], times[len(times) * 99 // 100]
    return f"{len(times)} probes: median {median:.0f} ms, 99% {high:.0f} ms, max {times[-1]:.0f} ms"


def _probe(address, pipe):
    probes = []
    while not pipe.poll(0.02):
        began, status = time.monotonic(), None
        # A real health check also opens a new connection each time.
        connection = http.client.HTTPConnection(*address, timeout=30)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request("GET", "/health")
            status = connection.getresponse().status
        probes.append((status, time.monotonic() - began))
    pipe.send(probes)
