"""What every route works with."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Protocol

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from vlm_server.api.http.admission import AdmissionControl
from vlm_server.api.http.errors import report_failure
from vlm_server.api.http.metrics import Metrics
from vlm_server.api.http.protocol import Body, GenerationRequest, Json
from vlm_server.engine.client import OutputQueue
from vlm_server.llm.pipeline import GenerationJob, Pipeline
from vlm_server.output.processor import TokenOutput
from vlm_server.prompt.budget import RequestBudget
from vlm_server.types.errors import RequestError

ENTRY_BYTES = 512  # a token or a logprob, while it waits for the rest of its reply
TURN_SECONDS = 0.001
MOST_EVENTS_AT_ONCE = 16
UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class ResponseBuilder(Protocol):
    id: str

    async def whole(self, pieces: AsyncIterator[TokenOutput]) -> Json: ...

    def events(self, pieces: AsyncIterator[TokenOutput]) -> AsyncGenerator[Json | None]:
        """None comes before each wait for a piece."""


class EventStream(StreamingResponse):
    """It sends no pings, which load testers take for broken chunks."""

    def __init__(self, events: AsyncGenerator[str]) -> None:
        super().__init__(events, 200, UNBUFFERED, "text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):  # or the work would stop only when collected
            await super().__call__(scope, receive, send)


class Service:
    def __init__(self, pipeline: Pipeline, admission: AdmissionControl, names: list[str]) -> None:
        self.pipeline, self.names = pipeline, names
        self.metrics = Metrics(pipeline, admission.server_budget, names[0])

    def served_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = (
                f"The model {asked[:200]!r} does not exist. This server has {self.names[0]!r}."
            )
            raise RequestError(message, "model", "model_not_found")
        return asked or self.names[0]

    def accept(self, body: Body) -> str:
        """The model's name to answer under."""
        name = self.served_name(body.model)
        body.refuse_unsupported()
        return name

    async def respond(
        self, job: Awaitable[GenerationJob], reply: ResponseBuilder, body: GenerationRequest
    ) -> Response:
        arrived, accepted, output_queue = time.monotonic(), await job, OutputQueue()
        budget = None if body.stream else body.budget
        pieces = self._pieces(accepted, output_queue, reply.id, arrived, budget)
        if body.stream:
            return EventStream(_stream(reply, pieces, output_queue))
        async with contextlib.aclosing(pieces):
            data = await _serialised(await reply.whole(pieces))
        return Response(data, media_type="application/json")

    async def _pieces(
        self,
        job: GenerationJob,
        output_queue: OutputQueue,
        request_id: str,
        arrived: float,
        budget: RequestBudget | None,
    ) -> AsyncGenerator[TokenOutput]:
        """`budget` is charged with them."""
        turn_ends = 0.0
        with self.metrics.watching(request_id, job, arrived) as watch:
            async with contextlib.aclosing(self.pipeline.generate(job, output_queue)) as pieces:
                async for piece in pieces:
                    watch(piece)
                    if budget:
                        budget.reserve_bytes(
                            ENTRY_BYTES * (1 + piece.logprob_count), is_answer=True
                        )
                    yield piece
                    if time.monotonic() > turn_ends:  # nothing else awaits while a backlog lasts
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + TURN_SECONDS


async def _serialised(reply: Json) -> bytes:
    """In turns, since a reply with many logprobs takes seconds."""
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    body, turn_ends = bytearray(), time.monotonic() + TURN_SECONDS
    for part in encoder.iterencode(reply):
        body += part.encode()
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + TURN_SECONDS
    return bytes(body)


async def _stream(
    reply: ResponseBuilder, pieces: AsyncGenerator[TokenOutput], output_queue: OutputQueue
) -> AsyncGenerator[str]:
    """An event with a type is named by it, as in /v1/responses. Other streams end in [DONE].

    Tokens that came together leave together, since a write costs as much as shaping a token.
    """
    last: Json = {}
    frames: list[str] = []
    try:
        async with contextlib.aclosing(pieces):
            async for event in reply.events(pieces):
                if event:
                    frames.append(_framed(last := event))
                elif frames and (output_queue.is_empty or len(frames) >= MOST_EVENTS_AT_ONCE):
                    yield "".join(frames)
                    frames.clear()
    except Exception as error:
        failure = report_failure(reply.id, error, None)[1]
        if "type" in last:
            failure |= failure["error"] | {
                "type": "error",
                "sequence_number": last["sequence_number"] + 1,
            }
        frames.append(_framed(failure))
    yield "".join(frames) + ("" if "type" in last else "data: [DONE]\n\n")


def _framed(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
