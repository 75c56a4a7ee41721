"""Accepts TCP connections, and limits the time and memory that a slow or idle client can take."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
LINGER_SECONDS = 5
ACCEPTS_AT_ONCE = 1024
OUT_OF_FILES_SECONDS = 0.1


async def accept(
    listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> None:
    """Accepts connections in batches until it is cancelled.

    uvloop's own server accepts one connection in each iteration of the event loop, so a health
    check would wait for seconds behind a burst of connections.
    """
    loop, opening = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    async def open_one(peer: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the TLS handshake failed
            await loop.connect_accepted_socket(protocol, peer, ssl=tls)

    def begin(peer: socket.socket) -> None:
        opening.add(task := loop.create_task(open_one(peer)))
        task.add_done_callback(opening.discard)

    listener.setblocking(False)
    while True:
        try:
            begin((await loop.sock_accept(listener))[0])
            for _ in range(ACCEPTS_AT_ONCE):
                begin(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            continue
        except OSError:
            await asyncio.sleep(OUT_OF_FILES_SECONDS)


def drop_stalled_peers(listener: socket.socket, seconds: float) -> None:
    """Makes the kernel close connections whose peer stops reading or vanishes for `seconds`."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        listener.setsockopt(socket.IPPROTO_TCP, option, int(min(seconds, 15)))


def with_header_limits(seconds: float) -> type[asyncio.Protocol]:
    """Returns uvicorn's HTTP protocol with limits on header size, header time and pipelining.

    uvicorn itself accepts headers of any length, waits for them for ever, and queues any number of
    pipelined requests.
    """

    class Connection(HttpToolsProtocol):
        _head_bytes = 0  # header or trailer bytes received since the parser last called the app
        # Set when a second pipelined request arrives. Further input is dropped, and the connection
        # closes after the first pipelined request's response.
        _ignores_input = False
        _previous_cycle: Any = None  # the previous request, which may still be running

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._deadline = self.loop.call_later(seconds, transport.close)

        def connection_lost(self, exc: Exception | None) -> None:
            self._deadline.cancel()
            if self._previous_cycle and not self._previous_cycle.response_complete:
                self._previous_cycle.disconnected = True
                self._previous_cycle.message_event.set()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._ignores_input:
                return
            self._head_bytes += len(data)
            super().data_received(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too long.")

        def on_headers_complete(self) -> None:
            self._head_bytes = 0
            self._deadline.cancel()
            if self.pipeline:
                self._ignores_input, self.cycle.keep_alive = True, False
                return
            self._previous_cycle = (
                self.cycle if self.cycle and not self.cycle.response_complete else None
            )
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            if not self._ignores_input:
                super().on_body(body)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.cycle.response_complete and not self.transport.is_closing():
                self._deadline.cancel()
                self._deadline = self.loop.call_later(seconds, self.transport.close)

    return Connection


def drain_before_close(app: ASGIApp) -> ASGIApp:
    """Middleware that reads the rest of a POST's body before it ends the response.

    Closing a socket with unread data resets the connection, and the client would never see the
    error. The middleware also keeps the request open until its last bytes are written, so that they
    stay counted in its budget.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        is_post = unread = scope.get("method") == "POST"

        async def tracking_receive() -> Message:
            nonlocal unread
            message = await receive()
            unread = unread and message.get("more_body", False)
            return message

        async def draining_send(message: Message) -> None:
            if is_post and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while unread:
                            await tracking_receive()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, tracking_receive, draining_send)

    return serve
