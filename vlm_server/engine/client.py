"""The front end's handle on the engine process."""

import asyncio
import contextlib
import logging
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator

from vlm_server.engine import wire
from vlm_server.families.deployment import Deployment
from vlm_server.types.errors import EngineError, StartError
from vlm_server.types.request import Cancel, Progress, Request

log = logging.getLogger(__name__)


class EngineClient:
    def __init__(self, deployment: Deployment) -> None:
        """Starts the process, which loads the model while the caller goes on."""
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: nothing in the current folder may shadow a module.
                [sys.executable, "-P", "-m", "vlm_server.engine.process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the front end, which then ends the engine
            )
        self._link.sendall(wire.frame(deployment))
        self._inboxes: dict[int, asyncio.Queue[Progress | None]] = {}
        self._listener: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return self._listener is not None and not self._listener.done()

    async def ready(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._link)
        try:
            failure = await wire.read(reader)
        except (EOFError, ConnectionError):
            failure = StartError(f"the engine ended while starting ({await self._exit_status()})")
        if failure:
            raise failure
        self._listener = asyncio.create_task(self._listen(reader))

    async def generate(self, request: Request) -> AsyncGenerator[Progress]:
        """The request's tokens. Closing the generator early cancels the request."""
        # Pixels take a while to copy; text does not repay the trip to a thread.
        spans = request.prompt.spans
        message = await asyncio.to_thread(wire.frame, request) if spans else wire.frame(request)
        if not self.alive:
            raise EngineError("the engine has stopped")
        inbox = self._inboxes[request.id] = asyncio.Queue()
        self._writer.write(message)
        finished = False
        try:
            while not finished:
                if (progress := await inbox.get()) is None:
                    raise EngineError("the engine has stopped")
                finished = progress.finish_reason is not None
                yield progress
        finally:
            del self._inboxes[request.id]
            if not finished and self.alive:
                self._writer.write(wire.frame(Cancel(request.id)))

    def close(self) -> None:
        if self._listener:
            self._listener.cancel()
            self._writer.close()
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    for progress in await wire.read(reader):
                        if inbox := self._inboxes.get(progress.request_id):
                            inbox.put_nowait(progress)
            log.error("The engine has stopped (%s)", await self._exit_status())
        finally:
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)

    async def _exit_status(self) -> str:
        code = await asyncio.to_thread(self._process.wait)
        return f"killed by signal {-code}" if code < 0 else f"exit status {code}"
