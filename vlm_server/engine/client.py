"""The front end's client of the engine process. It is safe to use from any thread or event loop."""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from vlm_server.engine import ipc
from vlm_server.engine.child import ChildProcess
from vlm_server.engine.early_rank import RANK_MODULE
from vlm_server.engine.launcher import RankLauncher
from vlm_server.engine.watchdog import Watchdog
from vlm_server.planning.deployment import Deployment
from vlm_server.types.errors import EngineError, StartError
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
from vlm_server.types.stats import EngineOutputs, EngineStats, PoolStats, ProfileResult

STOPPED = "the engine has stopped"
BACKLOG_TOKENS = 2048  # unread outputs in a queue, above which its requests are paused

log = logging.getLogger(__name__)


class OutputQueue:
    """Receives the engine's outputs for some requests, and pauses them while its reader lags."""

    def __init__(self) -> None:
        self.request_ids: set[int] = set()
        # For each request, a function that decodes the images whose patches were not sent with it.
        self.other_patches: dict[int, Callable[[], PatchesByDigest]] = {}
        self.send: Callable[[Pause | Resume], None] = lambda _: None
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[EngineOutput | None] = asyncio.Queue()
        self._failure: str | None = None
        self._paused: set[int] = set()

    @property
    def is_empty(self) -> bool:
        return self._queue.empty()

    def put(self, output: EngineOutput | None) -> None:
        """Queues an output, from any thread. None tells the reader to stop."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._enqueue, output)

    def fail(self, failure: str) -> None:
        """Makes the next `get` raise, even if outputs are unread: the server may be exiting."""
        self._failure = failure
        self.put(None)

    async def get(self) -> EngineOutput | None:
        while self._paused and self._queue.qsize() < BACKLOG_TOKENS // 2:
            self.send(Resume(self._paused.pop()))
        output = await self._queue.get()
        if self._failure:
            raise EngineError(self._failure)
        return output

    def drop(self, request_id: int) -> None:
        """Discards a request's queued and future outputs, as after a stop string."""
        self.request_ids.discard(request_id)
        for output in [self._queue.get_nowait() for _ in range(self._queue.qsize())]:
            if self._is_wanted(output):
                self._queue.put_nowait(output)

    def _is_wanted(self, output: EngineOutput | None) -> bool:
        return output is None or output.request_id in self.request_ids

    def _enqueue(self, output: EngineOutput | None) -> None:
        if not self._is_wanted(output):
            return
        self._queue.put_nowait(output)
        if output and self._queue.qsize() > BACKLOG_TOKENS:
            self._paused.add(output.request_id)
            self.send(Pause(output.request_id))


class EngineClient:
    def __init__(self, deployment: Deployment, early_rank: ChildProcess | None = None) -> None:
        self.failure: str | None = None  # why the engine has stopped, once it has
        pools = [PoolStats(0, group.num_pages - 1, 0) for group in deployment.limits.cache_groups]
        self.stats = EngineStats(0, 0, pools, {}, {})
        self._ranks = RankLauncher(deployment, RANK_MODULE, early_rank)
        self._watchdog = Watchdog(self._ranks)
        self._output_queues: dict[int, OutputQueue] = {}
        self._profile_results: deque[Future[ProfileResult]] = deque()  # oldest request first
        self._sender = ThreadPoolExecutor(1, "to-engine")  # sending large images takes a while
        self._decoder = ThreadPoolExecutor(2, "image-decoder")
        self._listener = threading.Thread(target=self._listen, name="from-engine", daemon=True)

    def wait_until_ready(
        self, tokenizer_json: str, end_ids: frozenset[int], timeout: float
    ) -> None:
        """Waits for all ranks to load, and starts the watchdog with `timeout` seconds.

        Rank 0 needs the tokenizer and the end-of-sequence ids to compile grammars.
        """
        self._send((tokenizer_json, end_ids))
        try:
            # Loading has no deadline, because compiling can take hours.
            messages = self._watchdog.messages()
            for _ in self._ranks.links:
                next(messages)
        except EngineError as error:
            raise StartError(f"{error} while starting") from None
        self._listener.start()
        self._watchdog.start(timeout)

    def check_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    @contextlib.contextmanager
    def serving(self, output_queue: OutputQueue) -> Iterator[None]:
        """Connects a queue to the engine, and cancels its unfinished requests on exit."""
        output_queue.send = self._send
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
        self._send(replace(request, prompt=prompt))

    def cancel(self, request_id: int) -> None:
        """Cancels a request. It does nothing if the request has already ended."""
        if self._output_queues.pop(request_id, None):
            self._send(Cancel(request_id))

    async def profile(self, on: bool) -> ProfileResult:
        """Starts or stops the profiler, and waits for the engine's reply."""
        result = Future[ProfileResult]()
        result.set_running_or_notify_cancel()  # a cancelled caller must not cancel the future
        self._profile_results.append(result)
        self.check_alive()
        self._send(Profile(on))
        return await asyncio.wrap_future(result)

    def stop(self, failure: str) -> None:
        """Kills the ranks. Open and later requests fail with this message."""
        self.failure = self.failure or failure
        for output_queue in list(self._output_queues.values()):
            output_queue.fail(self.failure)
        self._ranks.kill()

    def close(self) -> None:
        self.stop(STOPPED)
        if self._listener.is_alive():
            self._listener.join()
        self._decoder.shutdown(wait=False, cancel_futures=True)
        self._sender.shutdown(cancel_futures=True)
        self._ranks.close()

    def _send(self, message: object) -> None:
        if not self.failure:
            self._sender.submit(ipc.send, self._ranks.links[0], message)

    def _send_patches(
        self, request_id: int, output_queue: OutputQueue, decode: Callable[[], PatchesByDigest]
    ) -> None:
        try:
            self._send(ImagePatches(request_id, decode()))
        except Exception as error:  # without a failure the request would wait for ever
            output_queue.fail(f"a picture could not be decoded again: {error}")

    def _listen(self) -> None:
        try:
            for message in self._watchdog.messages():
                if isinstance(message, ProfileResult):
                    self._profile_results.popleft().set_result(message)
                else:
                    self._dispatch(message)
        except EngineError as error:
            if not self.failure:
                log.error("The engine has stopped: %s", error)
            self.stop(f"{STOPPED}: {error}")
        finally:
            self.stop(STOPPED)
            while self._profile_results:
                self._profile_results.popleft().set_result(ProfileResult(failure=self.failure))

    def _dispatch(self, message: EngineOutputs) -> None:
        """Hands each output to its request's queue, and sends the images that the engine needs."""
        self.stats, queues = message.stats, self._output_queues
        for output in message.outputs:
            find = queues.pop if output.finish_reason else queues.get
            if queue := find(output.request_id, None):
                queue.put(output)
        for request_id in message.awaiting_patches:
            queue = queues.get(request_id)
            if queue and (decode := queue.other_patches.pop(request_id, None)):
                self._decoder.submit(self._send_patches, request_id, queue, decode)
