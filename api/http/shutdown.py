"""Runs the HTTP server, and shuts it down on SIGTERM, on Ctrl-C, or when the engine stops."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn

from vlm_server.api.http.admission import SHUTTING_DOWN, AdmissionControl
from vlm_server.api.http.connection import accept
from vlm_server.api.http.garbage_collection import collect_garbage

DRAINED, FAILED, INTERRUPTED = 0, 1, 130
FAILING_SECONDS = 3  # after an engine failure, health checks get a 503 for this long
# The longest wait for slow clients to read their last bytes. An idle TLS client may never
# acknowledge a close.
FLUSH_SECONDS = 5
CLOSE_SECONDS = 0.5  # the least time that connections get to close
POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        """Disables uvicorn's handlers, which drain differently and re-raise the signal at exit."""
        return contextlib.nullcontext()


async def serve_until_shutdown(
    config: uvicorn.Config,
    listener: socket.socket,
    admission: AdmissionControl,
    grace: float,
    announce: Callable[[], None],
) -> int:
    """Serves until a signal or an engine failure, and returns the process's exit status."""
    server, signals = Server(config), set[int]()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, signals.add, number)
    serving = asyncio.create_task(server.serve(sockets=[]))
    protocol: Any = config.http_protocol_class
    connection = partial(protocol, config=config, server_state=server.server_state, app_state={})
    accepting = asyncio.create_task(accept(listener, connection, config.ssl))
    collecting = asyncio.create_task(collect_garbage(admission))

    async def wait(is_over: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (is_over() or serving.done() or signal.SIGINT in signals):
            if time.monotonic() >= deadline:
                return
            await asyncio.sleep(POLL_SECONDS)

    announce()
    await wait(lambda: signals or admission.unavailable_reason, math.inf)
    admission.is_draining, grace_ends = True, time.monotonic() + grace
    if signals == {signal.SIGTERM}:
        log.info("Draining %d open requests, for up to %g s", admission.open_requests, grace)
        await wait(
            lambda: not admission.open_requests or admission.unavailable_reason != SHUTTING_DOWN,
            grace,
        )
    failure = (
        None if admission.unavailable_reason == SHUTTING_DOWN else admission.unavailable_reason
    )
    admission.fail_open_requests()
    if failure:
        await wait(lambda: signals, FAILING_SECONDS)
    accepting.cancel()
    collecting.cancel()
    server.should_exit = True
    status = FAILED if failure else INTERRUPTED if signal.SIGINT in signals else DRAINED
    signals.clear()  # so that only a further Ctrl-C ends the waits
    # A failed request stays open until its client has read enough to make room for the error.
    await wait(lambda: not admission.open_requests, FLUSH_SECONDS)
    if status == DRAINED:
        await wait(serving.done, min(FLUSH_SECONDS, grace_ends - time.monotonic()))
    if (await asyncio.wait([serving], timeout=CLOSE_SECONDS))[0]:
        serving.result()
    if failure:
        print(f"vlm-server: {failure}", file=sys.stderr, flush=True)
    return status
