"""The `vlm-server serve` command."""

import argparse
import asyncio
import contextlib
import gc
import ipaddress
import logging
import math
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import uvicorn
import uvloop
from fastapi import FastAPI

from vlm_server.api.cli.log_relay import LogRelay
from vlm_server.api.http.app import create_app
from vlm_server.api.http.connection import drop_stalled_peers, with_header_limits
from vlm_server.api.http.shutdown import serve_until_shutdown
from vlm_server.engine.child import ChildProcess
from vlm_server.engine.heap import use_one_arena
from vlm_server.llm.pipeline import Pipeline
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

SWITCH_SECONDS = 0.001  # the longest that a Python thread keeps the GIL from the event loop

log = logging.getLogger(__name__)


def run(settings: Settings, arguments: argparse.Namespace) -> NoReturn:
    def announce(url: str) -> None:
        log.info("Serving %s on %s", settings.model, url)

    serve(settings, announce, arguments.early_rank)


def serve(
    settings: Settings, announce: Callable[[str], None], early_rank: ChildProcess | None
) -> NoReturn:
    """Loads the model and serves until the process exits. `announce` is called with the URL."""
    if not settings.api_keys and "VLLM_API_KEY" in os.environ:
        raise StartError("VLLM_API_KEY is empty; give it a key, or unset it to serve without one")
    # This handler applies while the model loads. serve_until_shutdown then installs its own.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # Raise the limit on open files, because each connection takes a file descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    sys.setswitchinterval(SWITCH_SECONDS)
    use_one_arena()
    if (level := settings.uvicorn_log_level) != "info":
        for name in "uvicorn", "vlm_server.api.http":
            logging.getLogger(name).setLevel(uvicorn.config.LOG_LEVELS[level])
    log_relay = LogRelay()
    tls = _tls_options(settings)
    with _bind(settings) as listener, contextlib.ExitStack() as parts:
        with log_relay.progress_bars():
            app = parts.enter_context(_app(settings, early_rank))
        config = uvicorn.Config(
            app,
            http=with_header_limits(settings.client_timeout),
            # With uvicorn's default of 5 s, a busy client can send its next request just as the
            # server closes the connection.
            timeout_keep_alive=math.ceil(settings.client_timeout),
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            **tls,
        )
        config.load()
        # Exempt existing objects from garbage collection. Scanning them would pause streams.
        gc.freeze()
        _listen(listener, settings, config.backlog)

        async def serve_and_exit() -> NoReturn:
            async with app.router.lifespan_context(app):
                status = await serve_until_shutdown(
                    config,
                    listener,
                    app.state.admission,
                    settings.shutdown_timeout,
                    lambda: announce(_url(listener, settings)),
                )
            parts.close()
            log_relay.close()
            os._exit(status)  # a normal exit joins threads, and one may be decoding media

        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
            loop.run(serve_and_exit())


@contextlib.contextmanager
def _app(settings: Settings, early_rank: ChildProcess | None) -> Iterator[FastAPI]:
    if settings.data_parallel_size > 1 or settings.ray_address:
        if early_rank:
            early_rank.kill()
        from vlm_server.api.cluster.launch import cluster_app  # slow to import

        with cluster_app(settings) as app:
            yield app
    else:
        with contextlib.closing(Pipeline(settings, early_rank)) as pipeline:
            yield create_app(pipeline, settings)


def _tls_options(settings: Settings) -> dict[str, Any]:
    """Returns uvicorn's TLS options. It loads the certificate once, so that errors come early."""
    if not settings.ssl_certfile:
        return {}
    options = settings.model_dump(
        mode="json", include={"ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"}
    )
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=settings.ssl_ca_certs)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        cause = "TLS needs a certificate and its key in PEM, without a password"
        raise StartError(f"{cause}: {error.strerror}") from None
    return options


def _bind(settings: Settings) -> socket.socket:
    """Binds the port before the model loads. Connections are refused until `_listen` is called."""
    with _naming_the_address(settings):
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        # Turn SO_REUSEADDR off until `_listen`, or a second server could bind the same port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    if not settings.api_keys and not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("There is no --api-key, so anyone who can reach %s can use it", address[0])
    return listener


def _listen(listener: socket.socket, settings: Settings, backlog: int) -> None:
    drop_stalled_peers(listener, settings.client_timeout)
    with _naming_the_address(settings):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(backlog)


def _url(listener: socket.socket, settings: Settings) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{scheme}://{host}:{listener.getsockname()[1]}"


@contextlib.contextmanager
def _naming_the_address(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not a valid host name")
        raise StartError(f"cannot listen on {settings.host}:{settings.port}: {cause}") from error
