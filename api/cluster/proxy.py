"""The HTTP app in front of the replicas. It checks access and forwards requests to them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import aiohttp
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import Receive, Scope, Send
from yarl import URL

from vlm_server.api.cluster.metrics import PoolMetrics
from vlm_server.api.cluster.replica_pool import LOST, ReplicaPool
from vlm_server.api.cluster.routing import cache_keys_of
from vlm_server.api.http.admission import AdmissionControl
from vlm_server.api.http.app import add_middleware_stack
from vlm_server.api.http.errors import (
    anthropic_error,
    is_anthropic,
    report_failure,
    responses_error,
)
from vlm_server.api.http.event_stream import EventStream, encode_event
from vlm_server.api.http.json_body import BodyParser
from vlm_server.api.http.protocol import Json
from vlm_server.api.http.request_log import adopt_request_id
from vlm_server.api.http.transport import read_body, while_connected
from vlm_server.settings.settings import Settings
from vlm_server.tools.sse import complete_events
from vlm_server.types.errors import EngineError, RequestError

UNRELAYED_HEADERS = (
    "connection",
    "content-length",
    "date",
    "request-id",
    "server",
    "transfer-encoding",
    "x-request-id",
)
METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def create_proxy(pool: ReplicaPool, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=lambda _: pool.health_checks())
    admission = AdmissionControl(pool, settings, max_slots_per_request=1)
    metrics = PoolMetrics(pool, (settings.served_model_name or [settings.model])[0])
    add_middleware_stack(app, admission, settings, metrics.count_failure)

    @app.get("/health")
    @app.get("/ping")
    async def health() -> Response:
        return Response(status_code=503 if admission.unavailable_reason or not pool.up else 200)

    @app.get("/metrics")
    async def all_metrics() -> Response:
        return Response(await metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    parser = BodyParser()

    @app.api_route("/{path:path}", methods=METHODS)
    async def relay(request: Request) -> Response:
        if request.method != "POST":
            return await _forward(pool, request, bytearray(), set())
        budget, cache_keys = request.scope["budget"], set()
        async with admission.admitted():
            body = await read_body(request, budget, admission.client_timeout)
            budget.reserve_slots(1)
            with contextlib.suppress(RequestError):  # the replica reports what is wrong
                cache_keys = _adopt_id_and_get_keys(request.scope, await parser.parse(body))
            return await while_connected(request, _forward(pool, request, body, cache_keys))

    return app


def _adopt_id_and_get_keys(scope: Scope, fields: Json) -> set[int]:
    """A function of its own, so that the parsed body is freed before the request is forwarded."""
    adopt_request_id(scope, fields)
    return cache_keys_of(fields)


class RelayedStream(EventStream):
    """A replica's event stream. `held` keeps the replica's connection open until it ends."""

    def __init__(
        self, events: AsyncGenerator[str], headers: dict[str, str], held: contextlib.AsyncExitStack
    ) -> None:
        super().__init__(events)
        self.headers.update(headers)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


async def _forward(
    pool: ReplicaPool, request: Request, body: bytearray, cache_keys: set[int]
) -> Response:
    path, request_id = request.scope["raw_path"].decode(), request.scope["request_id"]
    async with contextlib.AsyncExitStack() as held:
        request_to_replica = pool.request_to_replica(
            request_id, request.method, path, body, cache_keys
        )
        response = await held.enter_async_context(request_to_replica)
        headers = {name.lower(): value for name, value in response.headers.items()}
        headers = {name: value for name, value in headers.items() if name not in UNRELAYED_HEADERS}
        if "location" in headers:  # hide the replica's address
            headers["location"] = URL(headers["location"]).raw_path
        if response.content_type == "text/event-stream":
            return RelayedStream(_events(pool, response, request.scope), headers, held.pop_all())
        if request.method == "POST":  # other methods have no budget
            request.scope["budget"].reserve_bytes(response.content_length or 0, is_answer=True)
        try:
            return Response(await response.read(), response.status, headers)
        except aiohttp.ClientError:
            raise EngineError(pool.failure or LOST) from None


async def _events(
    pool: ReplicaPool, response: aiohttp.ClientResponse, scope: Scope
) -> AsyncGenerator[str]:
    """Relays complete events only, so that an error event can follow if the replica dies."""
    num_events = 0
    try:
        async for events in complete_events(response.content.iter_any()):
            num_events += events.count(b"\n\n")
            yield events.decode()
            await asyncio.sleep(0)  # let other tasks run while buffered data lasts
    except aiohttp.ClientError:
        request_id = scope["request_id"]
        status, body = report_failure(request_id, EngineError(pool.failure or LOST), None)
        if is_anthropic(scope):
            body = anthropic_error(status, body, request_id)
        elif scope["path"] == "/v1/responses":
            body = responses_error(body, num_events)
        yield encode_event(body)
