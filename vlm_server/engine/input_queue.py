"""The engine's input queue: receives the front end's messages while a step is running.

Threads read the socket and compile grammars, so neither delays a step. They queue changes to the
scheduler, which the engine's thread applies between steps.
"""

import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from vlm_server.engine import ipc
from vlm_server.engine.heap import trim_heap
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.engine.scheduler import Scheduler
from vlm_server.types.request import Cancel, ImagePatches, Pause, Profile, Request, Resume

GRAMMAR_THREADS = 2
IDLE_SECONDS = 1  # after this long without work, freed heap memory goes back to the system
# The stack size of new threads. llguidance compiles grammars recursively, and `prompt/workers.py`
# has already checked each grammar on a stack a quarter of this size.
STACK_BYTES = 16 << 20


class InputQueue:
    def __init__(
        self,
        link: socket.socket,
        scheduler: Scheduler,
        grammars: GrammarCompiler,
        profile: Callable[[bool], None],
    ) -> None:
        self._profile = profile
        self._link, self._scheduler, self._grammars = link, scheduler, grammars
        self._changes: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._compiling: set[int] = set()
        threading.stack_size(STACK_BYTES)
        self._compilers = ThreadPoolExecutor(GRAMMAR_THREADS, "grammar")
        threading.Thread(target=self._read, name="input-queue", daemon=True).start()

    def apply(self, wait: bool) -> None:
        """Applies the queued changes to the scheduler. With `wait`, it first waits for one."""
        while wait or not self._changes.empty():
            self._next_change()()
            wait = False

    def _next_change(self) -> Callable[[], None]:
        try:
            return self._changes.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            trim_heap()
        return self._changes.get()

    def _read(self) -> None:
        try:
            while True:
                message = ipc.receive(self._link)
                if isinstance(message, Cancel):
                    self._compiling.discard(message.request_id)
                    self._changes.put(partial(self._scheduler.remove, message.request_id))
                elif isinstance(message, Pause):
                    self._changes.put(partial(self._scheduler.pause, message.request_id))
                elif isinstance(message, Resume):
                    self._changes.put(partial(self._scheduler.resume, message.request_id))
                elif isinstance(message, ImagePatches):
                    self._changes.put(partial(self._scheduler.add_patches, message))
                elif isinstance(message, Profile):
                    self._changes.put(partial(self._profile, message.on))
                elif message.grammar is None:
                    self._changes.put(partial(self._scheduler.add, message))
                else:
                    self._compiling.add(message.id)
                    self._compilers.submit(self._compile, message, message.grammar)
        except Exception as error:  # raised on the engine's thread, so that the rank fails
            self._changes.put(partial(_raise, error))

    def _compile(self, request: Request, grammar: str) -> None:
        def add_unless_cancelled() -> None:
            if request.id in self._compiling:
                self._compiling.discard(request.id)
                self._scheduler.add(request, compiled)

        if request.id in self._compiling:
            compiled = None  # if compiling raises, the request is added anyway, and then fails
            try:
                compiled = self._grammars.compile(grammar)
            finally:
                self._changes.put(add_unless_cancelled)


def _raise(error: Exception) -> None:
    raise error
