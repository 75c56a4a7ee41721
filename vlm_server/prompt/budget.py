"""Limits the queue slots and the front end's memory that open requests hold, and cancels them."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from vlm_server.types.errors import RequestError

OUTPUT_OVERCOMMIT = 2  # responses in progress may bring the total to this multiple of max_bytes
# Work below this fraction of max_bytes never waits for working memory. Its total is bounded by the
# small number of threads.
SMALL_WORK_FRACTION = 1 / 8


@dataclass
class ServerBudget:
    """The limits of --max-num-queued-reqs and --max-queued-bytes, and the current usage."""

    max_slots: float = math.inf
    max_bytes: float = math.inf
    slots: int = 0
    bytes: int = 0
    released_bytes: int = 0  # the total since the server started
    # Temporary memory for decoding and tokenizing. It has its own limit of max_bytes, and does not
    # count towards `bytes`.
    working_bytes: int = 0
    lock: threading.Condition = field(default_factory=threading.Condition)


class RequestBudget:
    """One request's reservations in the ServerBudget, and its cancellation flag.

    Closing it releases the reservations. Threads that work for the request call
    `raise_if_cancelled`, and so stop once it is closed.

    Every function that loads, decodes or compiles for a request takes it as a required argument,
    so that a new route cannot bypass the limits by leaving it out.
    """

    def __init__(self, server_budget: ServerBudget) -> None:
        self._server_budget = server_budget
        self._slots = self._bytes = 0
        self._closed = False

    @classmethod
    def unlimited(cls) -> Self:
        """Returns a budget that only cancels, for work outside the HTTP server."""
        return cls(ServerBudget())

    def sub_budget(self) -> "RequestBudget":
        """Returns a budget for a part of the request, which the caller closes when that ends."""
        return RequestBudget(self._server_budget)

    @property
    def is_cancelled(self) -> bool:
        return self._closed

    @property
    def max_bytes(self) -> float:
        return self._server_budget.max_bytes

    def check_bytes_fit(self, size: int) -> None:
        """Raises if `size` bytes would not fit, to refuse a body before it is read."""
        self._check_bytes(size, self._server_budget.max_bytes)

    def reserve_slots(self, slots: int) -> None:
        """Reserves queue slots, or raises if none is free.

        The total may exceed the limit, because requests with n > 1 would otherwise starve.
        """
        with self._server_budget.lock:
            if self._server_budget.slots >= self._server_budget.max_slots:
                raise overloaded("requests")
            self._slots += slots
            self._server_budget.slots += slots

    def reserve_bytes(self, size: int, is_answer: bool = False) -> None:
        """Reserves memory until the request ends, or raises.

        Buffered output (`is_answer`) may exceed the server's limit, so that new requests cannot
        make a running one fail.
        """
        with self._server_budget.lock:
            self.raise_if_cancelled()
            try:
                self._check_bytes(
                    size, self._server_budget.max_bytes * (OUTPUT_OVERCOMMIT if is_answer else 1)
                )
            except RequestError:
                self._release_bytes()  # released at once, so that a competing upload can finish
                raise
            self._bytes += size
            self._server_budget.bytes += size

    def check_working_memory(self, size: int, param: str | None = None) -> None:
        """Refuses work that would not fit even on an idle server."""
        if size > (limit := self._server_budget.max_bytes):
            cause = f"{param or 'the request'} needs {size:,} bytes of memory to be processed, "
            cause += f"more than the {limit:,} of --max-queued-bytes"
            raise RequestError(cause, param, "request_too_large")

    @contextlib.contextmanager
    def working_memory(self, size: int, param: str | None = None) -> Iterator[None]:
        """Reserves temporary memory for a `with` block. It may wait, so call it on a thread.

        It waits only for other such blocks, and never for reserved bytes, whose owners may be
        waiting too. So it cannot deadlock, provided that these blocks are not nested.
        """
        self.check_working_memory(size, param)
        server_budget = self._server_budget
        with server_budget.lock:
            if size > SMALL_WORK_FRACTION * server_budget.max_bytes:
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

    def _check_bytes(self, size: int, server_limit: float) -> None:
        if self._bytes + size > (limit := self._server_budget.max_bytes):
            cause = f"the request needs more than the {limit:,} bytes of --max-queued-bytes"
            raise RequestError(cause, code="request_too_large")
        if self._server_budget.bytes + size > server_limit:
            raise overloaded("bytes")


def overloaded(what: str) -> RequestError:
    return RequestError(
        f"the server is at its limit of queued {what}; try again", code="overloaded"
    )
