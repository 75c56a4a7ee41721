"""Runs a generation job for a route, and sends its response whole or as server-sent events."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from fastapi import Response

from vlm_server.api.http.admission import AdmissionControl
from vlm_server.api.http.event_stream import EventBuilder, EventStream, encode_events
from vlm_server.api.http.metrics import Metrics
from vlm_server.api.http.protocol import Body, GenerationRequest, Json
from vlm_server.engine.client import OutputQueue
from vlm_server.llm.pipeline import GenerationJob, Pipeline
from vlm_server.output.processor import TokenOutput
from vlm_server.prompt.budget import RequestBudget
from vlm_server.types.errors import RequestError

ENTRY_BYTES = 512  # estimated memory of a buffered token or logprob in an unstreamed response
YIELD_SECONDS = 0.001  # the longest that one response keeps the event loop from other tasks


class ResponseBuilder(EventBuilder, Protocol):
    """Formats generated tokens as one route's response, streamed or whole."""

    async def whole(self, outputs: AsyncIterator[TokenOutput]) -> Json: ...


class Service:
    """The pipeline, served names and metrics that all routes share."""

    def __init__(self, pipeline: Pipeline, admission: AdmissionControl, names: list[str]) -> None:
        self.pipeline, self.names = pipeline, names
        self.metrics = Metrics(pipeline, admission.server_budget, names[0])

    def served_name(self, requested: str | None) -> str:
        if requested and requested not in self.names and not self.pipeline.adapter_for(requested):
            offered = self.names[0], *(adapter.name for adapter in self.pipeline.adapters)
            listed = ", ".join(map(repr, offered))
            message = f"The model {requested[:200]!r} does not exist. This server has {listed}."
            raise RequestError(message, "model", "model_not_found")
        return requested or self.names[0]

    def accept(self, body: Body) -> str:
        """Checks the model's name and the unsupported fields. Returns the name for the response."""
        name = self.served_name(body.model)
        body.refuse_unsupported()
        return name

    async def respond(
        self,
        pending_job: Awaitable[GenerationJob],
        response: ResponseBuilder,
        body: GenerationRequest,
        budget: RequestBudget,
    ) -> Response:
        arrived = time.monotonic()  # a request's latency includes the preparation of its job
        job, output_queue = await pending_job, OutputQueue()
        outputs = self._generate(
            job, output_queue, response.id, arrived, budget, is_buffered=not body.stream
        )
        if body.stream:
            return EventStream(encode_events(response, outputs, output_queue))
        async with contextlib.aclosing(outputs):
            data = await encode_json(await response.whole(outputs))
        return Response(data, media_type="application/json")

    async def _generate(
        self,
        job: GenerationJob,
        output_queue: OutputQueue,
        request_id: str,
        arrived: float,
        budget: RequestBudget,
        is_buffered: bool,
    ) -> AsyncGenerator[TokenOutput]:
        """Yields the job's tokens and records their metrics.

        With `is_buffered`, the response is held until it ends, so each token's memory is reserved
        in the request's budget.
        """
        yield_at = 0.0
        with self.metrics.watching(request_id, job, arrived) as watch:
            async with contextlib.aclosing(self.pipeline.generate(job, output_queue)) as outputs:
                async for output in outputs:
                    watch(output)
                    if is_buffered:
                        budget.reserve_bytes(
                            ENTRY_BYTES * (1 + output.logprob_count), is_answer=True
                        )
                    yield output
                    # Reading queued tokens never suspends, so yield to the event loop explicitly.
                    if time.monotonic() > yield_at:
                        await asyncio.sleep(0)
                        yield_at = time.monotonic() + YIELD_SECONDS


async def encode_json(response: Json, default: Callable[[Any], Any] | None = None) -> bytes:
    """Encodes JSON and yields to the event loop meanwhile, as many logprobs can take seconds."""
    encoder = json.JSONEncoder(
        ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=default
    )
    body, yield_at = bytearray(), time.monotonic() + YIELD_SECONDS
    for part in encoder.iterencode(response):
        body += part.encode()
        if time.monotonic() > yield_at:
            await asyncio.sleep(0)
            yield_at = time.monotonic() + YIELD_SECONDS
    return bytes(body)
