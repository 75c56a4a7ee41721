"""What each open request holds of the front end, and the bound on all of them together."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from vlm_server.types.errors import RequestError

OVERDRAFT = 2  # times the budget's bytes, for answers that are under way
SMALL_SHARE = 1 / 8  # work this small waits for no large work; the few threads bound its sum


@dataclass
class ServerBudget:
    max_slots: float = math.inf
    max_bytes: float = math.inf
    slots: int = 0
    bytes: int = 0
    released_bytes: int = 0  # bytes, since the start
    working_bytes: int = 0  # bytes of working memory, which have `max_bytes` to themselves
    lock: threading.Condition = field(default_factory=threading.Condition)


class RequestBudget:
    """One request's share. Threads that work for the request learn from it when to give up."""

    def __init__(self, server_budget: ServerBudget | None = None) -> None:
        self._server_budget = server_budget or ServerBudget()
        self._slots = self._bytes = 0
        self._closed = False

    @property
    def max_bytes(self) -> float:
        return self._server_budget.max_bytes

    def check_bytes_fit(self, size: int) -> None:
        """Takes nothing. It lets a request be refused before its body is read."""
        self._check_bytes(size, self._server_budget.max_bytes)

    def reserve_slots(self, slots: int) -> None:
        """One free place is enough, or requests that need several would starve."""
        with self._server_budget.lock:
            if self._server_budget.slots >= self._server_budget.max_slots:
                raise overloaded("requests")
            self._slots += slots
            self._server_budget.slots += slots

    def reserve_bytes(self, size: int, is_answer: bool = False) -> None:
        """An answer may overdraw, so that newcomers cannot take the room that it needs."""
        with self._server_budget.lock:
            self.raise_if_cancelled()
            try:
                self._check_bytes(
                    size, self._server_budget.max_bytes * (OVERDRAFT if is_answer else 1)
                )
            except RequestError:
                self._release_bytes()  # now, or uploads that collide would all be refused
                raise
            self._bytes += size
            self._server_budget.bytes += size

    def check_working_memory(self, size: int, param: str | None = None) -> None:
        """Refuses work that would not fit even on an idle server."""
        if size > (most := self._server_budget.max_bytes):
            cause = f"{param or 'the request'} needs {size:,} bytes of memory to be processed, "
            cause += f"more than the {most:,} of --max-queued-bytes"
            raise RequestError(cause, param, "request_too_large")

    @contextlib.contextmanager
    def working_memory(self, size: int, param: str | None = None) -> Iterator[None]:
        """Reserves working memory for a block, and waits on a worker thread until there is room.

        It waits only for other such blocks, never for held bytes, whose owners may be waiting too.
        So there is no deadlock, provided that these blocks are not nested.
        """
        self.check_working_memory(size, param)
        server_budget = self._server_budget
        with server_budget.lock:
            if size > SMALL_SHARE * server_budget.max_bytes:
                server_budget.lock.wait_for(
                    lambda: (
                        self._closed
                        or server_budget.working_bytes + size <= server_budget.max_bytes
                    )
                )
            self.raise_if_cancelled()
            server_budget.working_bytes += size
        try:
            yield
        finally:
            with server_budget.lock:
                server_budget.working_bytes -= size
                server_budget.lock.notify_all()

    def raise_if_cancelled(self) -> None:
        if self._closed:
            raise RequestError("the request has ended")

    def close(self) -> None:
        with self._server_budget.lock:
            self._server_budget.slots -= self._slots
            self._slots = 0
            self._release_bytes()
            self._closed = True
            self._server_budget.lock.notify_all()

    def _release_bytes(self) -> None:
        self._server_budget.bytes -= self._bytes
        self._server_budget.released_bytes += self._bytes
        self._bytes = 0

    def _check_bytes(self, size: int, most_together: float) -> None:
        if self._bytes + size > (most := self._server_budget.max_bytes):
            cause = f"the request needs more than the {most:,} bytes of --max-queued-bytes"
            raise RequestError(cause, code="request_too_large")
        if self._server_budget.bytes + size > most_together:
            raise overloaded("bytes")


def overloaded(what: str) -> RequestError:
    return RequestError(f"the server holds as many {what} as it may; try again", code="overloaded")
