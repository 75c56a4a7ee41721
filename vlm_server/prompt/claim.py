"""What each open request holds of the front end, and the bound on all of them together."""

import math
import threading
from dataclasses import dataclass, field

from vlm_server.types.errors import RequestError

OVERDRAFT = 2  # times the budget's bytes, for answers that are under way


@dataclass
class Budget:
    most_places: float = math.inf
    most_bytes: float = math.inf
    places: int = 0
    bytes: int = 0
    released: int = 0  # bytes, since the start
    lock: threading.Lock = field(default_factory=threading.Lock)


class Claim:
    """One request's share. Threads that work for the request learn from it when to give up."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget or Budget()
        self._places = self._bytes = 0
        self._closed = False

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
            self._check_bytes(size, self._budget.most_bytes * (OVERDRAFT if is_answer else 1))
            self._bytes += size
            self._budget.bytes += size

    def check_open(self) -> None:
        if self._closed:
            raise RequestError("the request has ended")

    def close(self) -> None:
        with self._budget.lock:
            self._budget.places -= self._places
            self._budget.bytes -= self._bytes
            self._budget.released += self._bytes
            self._places = self._bytes = 0
            self._closed = True

    def _check_bytes(self, size: int, most_together: float) -> None:
        if self._bytes + size > (most := self._budget.most_bytes):
            cause = f"the request needs more than the {most:,} bytes of --max-queued-bytes"
            raise RequestError(cause, code="request_too_large")
        if self._budget.bytes + size > most_together:
            raise overloaded("bytes")


def overloaded(what: str) -> RequestError:
    return RequestError(f"the server holds as many {what} as it may; try again", code="overloaded")
