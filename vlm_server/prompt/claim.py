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
class Budget:
    most_places: float = math.inf
    most_bytes: float = math.inf
    places: int = 0
    bytes: int = 0
    released: int = 0  # bytes, since the start
    borrowed: int = 0  # bytes of working memory, which have `most_bytes` to themselves
    lock: threading.Condition = field(default_factory=threading.Condition)


class Claim:
    """One request's share. Threads that work for the request learn from it when to give up."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget or Budget()
        self._places = self._bytes = 0
        self._closed = False

    @property
    def most_bytes(self) -> float:
        return self._budget.most_bytes

    def check_room(self, size: int) -> None:
        """Takes nothing. It lets a request be refused before its body is read."""
        self._check_bytes(size, self._budget.most_bytes)

    def seat(self, places: int) -> None:
        """One free place is enough, or requests that need several would starve."""
        with self._budget.lock:
            if self._budget.places >= self._budget.most_places:
                raise overloaded("requests")
            self._places += places
            self._budget.places += places

    def hold(self, size: int, is_answer: bool = False) -> None:
        """An answer may overdraw, so that newcomers cannot take the room that it needs."""
        with self._budget.lock:
            self.check_open()
            try:
                self._check_bytes(size, self._budget.most_bytes * (OVERDRAFT if is_answer else 1))
            except RequestError:
                self._release_bytes()  # now, or uploads that collide would all be refused
                raise
            self._bytes += size
            self._budget.bytes += size

    def check_borrowable(self, size: int, param: str | None = None) -> None:
        """Refuses work that would not fit even on an idle server."""
        if size > (most := self._budget.most_bytes):
            cause = f"{param or 'the request'} needs {size:,} bytes of memory to be processed, "
            cause += f"more than the {most:,} of --max-queued-bytes"
            raise RequestError(cause, param, "request_too_large")

    @contextlib.contextmanager
    def borrowed(self, size: int, param: str | None = None) -> Iterator[None]:
        """Reserves working memory for a block, and waits on a worker thread until there is room.

        It waits only for other such blocks, never for held bytes, whose owners may be waiting too.
        So there is no deadlock, provided that these blocks are not nested.
        """
        self.check_borrowable(size, param)
        budget = self._budget
        with budget.lock:
            if size > SMALL_SHARE * budget.most_bytes:
                budget.lock.wait_for(
                    lambda: self._closed or budget.borrowed + size <= budget.most_bytes
                )
            self.check_open()
            budget.borrowed += size
        try:
            yield
        finally:
            with budget.lock:
                budget.borrowed -= size
                budget.lock.notify_all()

    def check_open(self) -> None:
        if self._closed:
            raise RequestError("the request has ended")

    def close(self) -> None:
        with self._budget.lock:
            self._budget.places -= self._places
            self._places = 0
            self._release_bytes()
            self._closed = True
            self._budget.lock.notify_all()

    def _release_bytes(self) -> None:
        self._budget.bytes -= self._bytes
        self._budget.released += self._bytes
        self._bytes = 0

    def _check_bytes(self, size: int, most_together: float) -> None:
        if self._bytes + size > (most := self._budget.most_bytes):
            cause = f"the request needs more than the {most:,} bytes of --max-queued-bytes"
            raise RequestError(cause, code="request_too_large")
        if self._budget.bytes + size > most_together:
            raise overloaded("bytes")


def overloaded(what: str) -> RequestError:
    return RequestError(f"the server holds as many {what} as it may; try again", code="overloaded")
