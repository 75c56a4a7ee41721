"""vlm-server serve"""

import argparse
import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys

import uvicorn
import uvloop

from vlm_server.api.http.app import create_app
from vlm_server.llm.pipeline import Pipeline
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

log = logging.getLogger(__name__)


def run(settings: Settings, _: argparse.Namespace) -> None:
    # uvicorn sends it again once it has drained. By default, the ranks would be left as orphans.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with (
        _bind(settings.host, settings.port) as listener,
        contextlib.closing(Pipeline(settings)) as pipeline,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
    ):
        app = create_app(pipeline, settings)
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5)
        gc.freeze()  # or a collection would walk every module in the middle of a stream
        listener.listen(config.backlog)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Serving %s on http://%s:%d", settings.model, host, listener.getsockname()[1])
        loop.run(uvicorn.Server(config).serve([listener]))


def _bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads. Connections are refused until it has."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener
