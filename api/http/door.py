"""Lets requests in while there is room, and until the server stops."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.types import ASGIApp, Receive, Scope, Send

from vlm_server.llm.pipeline import Pipeline
from vlm_server.prompt.claim import Budget, Claim
from vlm_server.settings import container
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import EngineError

MOST_QUEUED_BYTES = 2 << 30
SHUTTING_DOWN = "the server is shutting down"


class Door:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        usual_bytes = min(MOST_QUEUED_BYTES, container.memory_bytes() // 8)
        self.budget = Budget(settings.max_num_queued_reqs, settings.max_queued_bytes or usual_bytes)
        self.patience = settings.client_timeout
        self.most_places = pipeline.deployment.limits.sequences  # for one request
        self.open_requests = 0
        self.is_draining = False
        self._engine = pipeline.engine
        self._interruptions: set[asyncio.Timeout] = set()

    @property
    def refusal(self) -> str | None:
        """Why no new work is taken."""
        return self._engine.failure or (SHUTTING_DOWN if self.is_draining else None)

    def with_claims(self, app: ASGIApp) -> ASGIApp:
        """A middleware, since a claim lasts until the last byte of a stream."""

        async def claiming(scope: Scope, receive: Receive, send: Send) -> None:
            self.open_requests += 1
            try:
                with contextlib.closing(Claim(self.budget)) as claim:
                    scope["claim"] = claim
                    await app(scope, receive, send)
            finally:
                self.open_requests -= 1

        return claiming

    @contextlib.asynccontextmanager
    async def entered(self) -> AsyncIterator[None]:
        """Around all that a request does before its response begins."""
        if self.refusal:
            raise EngineError(self.refusal)
        interruption = asyncio.timeout(None)
        try:
            async with interruption:
                self._interruptions.add(interruption)
                yield
        except TimeoutError:
            if interruption.expired():
                raise EngineError(self.refusal) from None
            raise
        finally:
            self._interruptions.discard(interruption)

    def fail_open_requests(self) -> None:
        """At whatever stage each is."""
        self._engine.stop(SHUTTING_DOWN)
        while self._interruptions:
            self._interruptions.pop().reschedule(0)
