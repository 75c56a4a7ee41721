"""Admission control: accepts requests while the queue has space and the server is not stopping."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

from starlette.types import ASGIApp, Receive, Scope, Send

from vlm_server.api.http.errors import Refuse
from vlm_server.prompt.budget import RequestBudget, ServerBudget, overloaded
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import EngineError

REFUSALS_PER_LOOP_ITERATION = 16
SHUTTING_DOWN = "the server is shutting down"


class Stoppable(Protocol):
    """What serves the admitted requests: one engine, or a pool of replicas."""

    failure: str | None

    def stop(self, cause: str, /) -> None: ...


class AdmissionControl:
    """Counts open requests against the server's budget, and fails them at shutdown."""

    def __init__(self, engine: Stoppable, settings: Settings, max_slots_per_request: int) -> None:
        self.server_budget = ServerBudget(settings.max_num_queued_reqs, settings.queued_bytes)
        self.client_timeout = settings.client_timeout
        self.max_slots_per_request = max_slots_per_request
        self.open_requests = self._arriving = 0
        self.is_draining = False
        self._engine = engine
        self._interruptions: set[asyncio.Timeout] = set()

    @property
    def unavailable_reason(self) -> str | None:
        """The reason why the server takes no new requests, or None while it does."""
        return self._engine.failure or (SHUTTING_DOWN if self.is_draining else None)

    def middleware(self, app: ASGIApp, refuse: Refuse) -> ASGIApp:
        """Middleware that gives each POST a RequestBudget, held until its last byte is sent.

        Only one POST starts in each iteration of the event loop, so that a burst of requests does
        not delay health checks or running streams.
        """
        beginning, refusing = asyncio.Lock(), asyncio.Semaphore(REFUSALS_PER_LOOP_ITERATION)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("method") != "POST":
                await app(scope, receive, send)
            elif self.server_budget.slots + self._arriving >= self.server_budget.max_slots:
                await _wait_for_loop_iteration(refusing)
                await refuse(scope, overloaded("requests"))(scope, receive, send)
            else:
                self.open_requests += 1
                self._arriving += 1
                await _wait_for_loop_iteration(beginning)
                self._arriving -= 1
                try:
                    with contextlib.closing(RequestBudget(self.server_budget)) as scope["budget"]:
                        await app(scope, receive, send)
                finally:
                    self.open_requests -= 1

        return serve

    @contextlib.asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        """Wraps a request's work until its response starts, so that a shutdown can interrupt it."""
        if self.unavailable_reason:
            raise EngineError(self.unavailable_reason)
        interruption = asyncio.timeout(None)
        try:
            async with interruption:
                self._interruptions.add(interruption)
                yield
        except TimeoutError:
            if interruption.expired():
                raise EngineError(self.unavailable_reason) from None
            raise
        finally:
            self._interruptions.discard(interruption)

    def fail_open_requests(self) -> None:
        """Fails every open request, whether it is uploading, being prepared or generating."""
        self._engine.stop(SHUTTING_DOWN)
        while self._interruptions:
            self._interruptions.pop().reschedule(0)


async def _wait_for_loop_iteration(limit: asyncio.Lock | asyncio.Semaphore) -> None:
    async with limit:
        await asyncio.sleep(0)
