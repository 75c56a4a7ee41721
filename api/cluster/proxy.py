"""The application at the one address. It guards as a single server does, and relays."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator

import aiohttp
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import Receive, Scope, Send
from yarl import URL

from vlm_server.api.cluster.metrics import PoolMetrics
from vlm_server.api.cluster.replica_pool import LOST, ReplicaPool
from vlm_server.api.cluster.routing import marks_of
from vlm_server.api.http.admission import AdmissionControl
from vlm_server.api.http.app import add_middleware_stack
from vlm_server.api.http.errors import report_failure
from vlm_server.api.http.json_body import BodyParser
from vlm_server.api.http.service import EventStream
from vlm_server.api.http.transport import read_body, while_connected
from vlm_server.prompt.budget import RequestBudget
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import EngineError, RequestError

OWN_HEADERS = "connection", "content-length", "date", "server", "transfer-encoding", "x-request-id"
METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def create_proxy(fleet: ReplicaPool, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=lambda _: fleet.watched())
    admission = AdmissionControl(fleet, settings, max_slots_per_request=1)
    metrics = PoolMetrics(fleet, (settings.served_model_name or [settings.model])[0])
    add_middleware_stack(app, admission, settings, metrics.count_failure)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if admission.unavailable_reason or not fleet.up else 200)

    @app.get("/metrics")
    async def all_metrics() -> Response:
        return Response(await metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    parser = BodyParser()

    @app.api_route("/{path:path}", methods=METHODS)
    async def relay(request: Request) -> Response:
        if request.method != "POST":
            return await _relayed(fleet, request, bytearray(), set())
        budget, marks = request.scope["budget"], set()
        async with admission.admitted():
            body = await read_body(request, budget, admission.client_timeout)
            budget.reserve_slots(1)
            with contextlib.suppress(RequestError):
                marks = marks_of(await parser.parse(body))
            return await while_connected(request, _relayed(fleet, request, body, marks))

    return app


class RelayedStream(EventStream):
    def __init__(
        self, events: AsyncGenerator[str], headers: dict[str, str], held: contextlib.AsyncExitStack
    ) -> None:
        super().__init__(events)
        self.headers.update(headers)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


async def _relayed(
    fleet: ReplicaPool, request: Request, body: bytearray, marks: set[int]
) -> Response:
    path, request_id = request.scope["raw_path"].decode(), request.scope["request_id"]
    async with contextlib.AsyncExitStack() as held:
        asking = fleet.asking(request_id, request.method, path, body, marks)
        answer = await held.enter_async_context(asking)
        headers = {name.lower(): value for name, value in answer.headers.items()}
        headers = {name: value for name, value in headers.items() if name not in OWN_HEADERS}
        if "location" in headers:  # it names the replica
            headers["location"] = URL(headers["location"]).raw_path
        if answer.content_type == "text/event-stream":
            return RelayedStream(_events(fleet, answer, request_id), headers, held.pop_all())
        request.scope.get("budget", RequestBudget()).reserve_bytes(
            answer.content_length or 0, is_answer=True
        )
        try:
            return Response(await answer.read(), answer.status, headers)
        except aiohttp.ClientError:
            raise EngineError(fleet.failure or LOST) from None


async def _events(
    fleet: ReplicaPool, answer: aiohttp.ClientResponse, request_id: str
) -> AsyncGenerator[str]:
    """Whole events only, so that an error can follow wherever the replica breaks off."""
    rest = b""
    try:
        async for block in answer.content.iter_any():
            events, gap, rest = (rest + block).rpartition(b"\n\n")
            if gap:
                yield (events + gap).decode()
            await asyncio.sleep(0)  # nothing else awaits while a backlog lasts
    except aiohttp.ClientError:
        failure = report_failure(request_id, EngineError(fleet.failure or LOST), None)[1]
        yield f"data: {json.dumps(failure)}\n\n"
