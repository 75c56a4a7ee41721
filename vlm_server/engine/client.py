"""The front end's handle on the engine. Any thread and any event loop may use it."""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from vlm_server.engine import ipc
from vlm_server.engine.launcher import RankLauncher
from vlm_server.planning.deployment import Deployment
from vlm_server.types.errors import EngineError
from vlm_server.types.request import (
    Cancel,
    EngineOutput,
    ImagePatches,
    PatchesByDigest,
    Pause,
    Profile,
    Request,
    Resume,
)
from vlm_server.types.stats import EngineStats, ProfileResult

STOPPED = "the engine has stopped"
BACKLOG_TOKENS = 2048

log = logging.getLogger(__name__)


class OutputQueue:
    """Where the progress of some requests arrives. They pause while its reader lags."""

    def __init__(self) -> None:
        self.request_ids: set[int] = set()
        self.other_patches: dict[int, Callable[[], PatchesByDigest]] = {}  # until they are sent
        self.tell: Callable[[Pause | Resume], None] = lambda _: None
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[EngineOutput | None] = asyncio.Queue()
        self._failure: str | None = None
        self._paused: set[int] = set()

    @property
    def is_empty(self) -> bool:
        return self._queue.empty()

    def put(self, progress: EngineOutput | None) -> None:
        """None tells the reader to leave."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrive, progress)

    def fail(self, failure: str) -> None:
        """It overtakes any backlog, for which there may be no time."""
        self._failure = failure
        self.put(None)

    async def get(self) -> EngineOutput | None:
        while self._paused and self._queue.qsize() < BACKLOG_TOKENS // 2:
            self.tell(Resume(self._paused.pop()))
        progress = await self._queue.get()
        if self._failure:
            raise EngineError(self._failure)
        return progress

    def drop(self, request_id: int) -> None:
        """Its reader has ended it, and gets no more of its progress, queued or on the way."""
        self.request_ids.discard(request_id)
        for progress in [self._queue.get_nowait() for _ in range(self._queue.qsize())]:
            if self._is_wanted(progress):
                self._queue.put_nowait(progress)

    def _is_wanted(self, progress: EngineOutput | None) -> bool:
        return progress is None or progress.request_id in self.request_ids

    def _arrive(self, progress: EngineOutput | None) -> None:
        if not self._is_wanted(progress):
            return
        self._queue.put_nowait(progress)
        if progress and self._queue.qsize() > BACKLOG_TOKENS:
            self._paused.add(progress.request_id)
            self.tell(Pause(progress.request_id))


class EngineClient:
    def __init__(self, deployment: Deployment) -> None:
        self.failure: str | None = None  # why it has stopped
        self.stats = EngineStats(0, 0, 0, deployment.limits.num_pages - 1, 0, {}, {})
        self._world = RankLauncher(deployment)
        self._output_queues: dict[int, OutputQueue] = {}
        self._captures: deque[Future[ProfileResult]] = deque()  # not yet answered
        self._sender = ThreadPoolExecutor(1, "to-engine")  # pixels take a while to copy
        self._decoder = ThreadPoolExecutor(2, "pixels-again")
        self._listener = threading.Thread(target=self._listen, name="from-engine", daemon=True)

    def wait_until_ready(
        self, tokenizer_json: str, end_ids: frozenset[int], patience: float
    ) -> None:
        """Rank 0 needs the first two to follow grammars."""
        self._tell((tokenizer_json, end_ids))
        self._world.wait_until_loaded()
        self._listener.start()
        self._world.watch(patience)

    def check_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    @contextlib.contextmanager
    def serving(self, output_queue: OutputQueue) -> Iterator[None]:
        """On leaving, the inbox's unfinished requests are cancelled."""
        output_queue.tell = self._tell
        try:
            yield
        finally:
            for request_id in output_queue.request_ids:
                self.cancel(request_id)

    def submit(self, request: Request, output_queue: OutputQueue) -> None:
        output_queue.request_ids.add(request.id)
        output_queue.other_patches[request.id] = request.prompt.other_patches
        self._output_queues[request.id] = output_queue
        self.check_alive()
        prompt = replace(request.prompt, other_patches=dict)
        self._tell(replace(request, prompt=prompt))

    def cancel(self, request_id: int) -> None:
        """A request that has ended is passed over."""
        if self._output_queues.pop(request_id, None):
            self._tell(Cancel(request_id))

    async def profile(self, on: bool) -> ProfileResult:
        """Starts or stops a capture, and waits until the engine has."""
        answer = Future[ProfileResult]()
        answer.set_running_or_notify_cancel()  # it keeps its place if the caller leaves
        self._captures.append(answer)
        self.check_alive()
        self._tell(Profile(on))
        return await asyncio.wrap_future(answer)

    def stop(self, failure: str) -> None:
        """Open requests fail with this message, and so do later ones."""
        self.failure = self.failure or failure
        for output_queue in list(self._output_queues.values()):
            output_queue.fail(self.failure)
        self._world.kill()

    def close(self) -> None:
        self.stop(STOPPED)
        if self._listener.is_alive():
            self._listener.join()
        self._decoder.shutdown(wait=False, cancel_futures=True)
        self._sender.shutdown(cancel_futures=True)
        for link in self._world.links:
            link.close()

    def _tell(self, message: object) -> None:
        if not self.failure:
            self._sender.submit(ipc.send, self._world.links[0], message)

    def _supply(
        self, request_id: int, output_queue: OutputQueue, decode: Callable[[], PatchesByDigest]
    ) -> None:
        try:
            self._tell(ImagePatches(request_id, decode()))
        except Exception as error:  # whatever it is, the request must not wait for ever
            output_queue.fail(f"a picture could not be decoded again: {error}")

    def _listen(self) -> None:
        try:
            for report in self._world.messages():
                if isinstance(report, ProfileResult):
                    self._captures.popleft().set_result(report)
                    continue
                self.stats = report.stats
                for progress in report.progress:
                    find = (
                        self._output_queues.pop
                        if progress.finish_reason
                        else self._output_queues.get
                    )
                    if output_queue := find(progress.request_id, None):
                        output_queue.put(progress)
                for request_id in report.lacking_pixels:
                    output_queue = self._output_queues.get(request_id)
                    if output_queue and (
                        decode := output_queue.other_patches.pop(request_id, None)
                    ):
                        self._decoder.submit(self._supply, request_id, output_queue, decode)
        except EngineError as error:
            if not self.failure:
                log.error("The engine has stopped: %s", error)
            self.stop(f"{STOPPED}: {error}")
        finally:
            self.stop(STOPPED)
            while self._captures:
                self._captures.popleft().set_result(ProfileResult(failure=self.failure))
