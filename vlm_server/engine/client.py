"""The front end's handle on the engine. Any thread and any event loop may use it."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from vlm_server.engine import wire
from vlm_server.engine.world import World
from vlm_server.families.deployment import Deployment
from vlm_server.types.errors import EngineError
from vlm_server.types.request import Cancel, PatchesByDigest, Pixels, Progress, Request
from vlm_server.types.stats import Stats

log = logging.getLogger(__name__)


class Inbox:
    """Where the progress of some requests arrives."""

    def __init__(self) -> None:
        self.request_ids: set[int] = set()
        self.other_patches: dict[int, Callable[[], PatchesByDigest]] = {}  # until they are sent
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Progress | EngineError | None] = asyncio.Queue()

    def put(self, progress: Progress | EngineError | None) -> None:
        """None tells the reader to leave."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, progress)

    async def get(self) -> Progress | None:
        if isinstance(progress := await self._queue.get(), EngineError):
            raise progress
        return progress


class EngineClient:
    def __init__(self, deployment: Deployment) -> None:
        self.alive = False
        self.stats = Stats(0, 0, 0, {}, {})
        self._world = World(deployment)
        self._inboxes: dict[int, Inbox] = {}
        self._sender = ThreadPoolExecutor(1, "to-engine")  # pixels take a while to copy
        self._decoder = ThreadPoolExecutor(1, "pixels-again")
        self._listener = threading.Thread(target=self._listen, name="from-engine", daemon=True)

    def wait_until_ready(self, tokenizer_json: str, end_ids: frozenset[int]) -> None:
        """Rank 0 needs these two to follow grammars."""
        self._sender.submit(self._send, (tokenizer_json, end_ids))
        self._world.wait_until_loaded()
        self.alive = True
        self._listener.start()

    @contextlib.contextmanager
    def serving(self, inbox: Inbox) -> Iterator[None]:
        """On leaving, the inbox's unfinished requests are cancelled."""
        try:
            yield
        finally:
            for request_id in inbox.request_ids:
                self.cancel(request_id)

    def submit(self, request: Request, inbox: Inbox) -> None:
        inbox.request_ids.add(request.id)
        inbox.other_patches[request.id] = request.prompt.other_patches
        self._inboxes[request.id] = inbox
        if not self.alive:
            raise EngineError("the engine has stopped")
        prompt = replace(request.prompt, other_patches=dict)
        self._sender.submit(self._send, replace(request, prompt=prompt))

    def cancel(self, request_id: int) -> None:
        """A request that has ended is passed over."""
        if self._inboxes.pop(request_id, None) and self.alive:
            self._sender.submit(self._send, Cancel(request_id))

    def close(self) -> None:
        self.alive = False
        self._world.kill()
        if self._listener.is_alive():
            self._listener.join()
        self._decoder.shutdown(cancel_futures=True)
        self._sender.shutdown(cancel_futures=True)
        for link in self._world.links:
            link.close()

    def _send(self, message: object) -> None:
        self._world.links[0].sendall(wire.frame(message))

    def _supply(self, request_id: int, inbox: Inbox, decode: Callable[[], PatchesByDigest]) -> None:
        try:
            self._sender.submit(self._send, Pixels(request_id, decode()))
        except Exception as error:  # whatever it is, the request must not wait for ever
            inbox.put(EngineError(f"a picture could not be decoded again: {error}"))

    def _listen(self) -> None:
        try:
            for report in self._world.messages():
                self.stats = report.stats
                for progress in report.progress:
                    find = self._inboxes.pop if progress.finish_reason else self._inboxes.get
                    if inbox := find(progress.request_id, None):
                        inbox.put(progress)
                for request_id in report.lacking_pixels:
                    inbox = self._inboxes.get(request_id)
                    if inbox and (decode := inbox.other_patches.pop(request_id, None)):
                        self._decoder.submit(self._supply, request_id, inbox, decode)
        except EngineError as error:
            if self.alive:
                log.error("The engine has stopped: %s", error)
        finally:
            self.alive = False
            self._world.kill()
            for inbox in list(self._inboxes.values()):
                inbox.put(EngineError("the engine has stopped"))
