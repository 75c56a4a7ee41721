"""Taking connections in, and what one may cost before and after its request."""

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
    """Until it is cancelled. uvloop's own server takes one connection in each turn of the loop,
    and so a probe would wait for seconds behind a crowd."""
    loop, opening = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    async def open_one(link: socket.socket) -> None:
        with contextlib.suppress(OSError):  # a handshake has failed
            await loop.connect_accepted_socket(protocol, link, ssl=tls)

    def begin(link: socket.socket) -> None:
        opening.add(task := loop.create_task(open_one(link)))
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
    """The system then ends a connection whose other end takes no bytes, or has vanished."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        listener.setsockopt(socket.IPPROTO_TCP, option, int(min(seconds, 15)))


def with_header_limits(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn takes a head at any length, waits for it for ever, and queues any number."""

    class Connection(HttpToolsProtocol):
        _head_bytes = 0  # or a trailer's: those since the parser last gave anything to the app
        _is_deaf = False  # to all after one pipelined request; its reply closes the connection
        _earlier: Any = None  # the request before the newest, which may still be running

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._deadline = self.loop.call_later(seconds, transport.close)

        def connection_lost(self, exc: Exception | None) -> None:
            self._deadline.cancel()
            if self._earlier and not self._earlier.response_complete:
                self._earlier.disconnected = True
                self._earlier.message_event.set()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._is_deaf:
                return
            self._head_bytes += len(data)
            super().data_received(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too long.")

        def on_headers_complete(self) -> None:
            self._head_bytes = 0
            self._deadline.cancel()
            if self.pipeline:
                self._is_deaf, self.cycle.keep_alive = True, False
                return
            self._earlier = self.cycle if self.cycle and not self.cycle.response_complete else None
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            if not self._is_deaf:
                super().on_body(body)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.cycle.response_complete and not self.transport.is_closing():
                self._deadline.cancel()
                self._deadline = self.loop.call_later(seconds, self.transport.close)

    return Connection


def lingering(app: ASGIApp) -> ASGIApp:
    """Closing on an unread body resets the connection, and the client never sees the refusal.

    A reply also ends only once its bytes have left, so that they stay within its claim.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        is_post = unread = scope.get("method") == "POST"

        async def noting_the_end() -> Message:
            nonlocal unread
            message = await receive()
            unread = unread and message.get("more_body", False)
            return message

        async def after_the_body(message: Message) -> None:
            if is_post and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while unread:
                            await noting_the_end()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, noting_the_end, after_the_body)

    return serve
