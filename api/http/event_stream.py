"""Sends a response as server-sent events."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Protocol

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from vlm_server.api.http.errors import report_failure
from vlm_server.api.http.protocol import Json
from vlm_server.engine.client import OutputQueue
from vlm_server.output.processor import TokenOutput

MAX_EVENTS_PER_WRITE = 16
UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class EventBuilder(Protocol):
    """Formats generated tokens as one route's stream events."""

    id: str

    def events(self, outputs: AsyncIterator[TokenOutput]) -> AsyncGenerator[Json | None]:
        """Yields the stream's events, and None each time it is about to wait for a token."""

    def failure_event(self, status: int, body: Json) -> Json:
        """Returns the event that ends a stream, from the status and body of its error."""


class EventStream(StreamingResponse):
    """A server-sent event stream. It sends no keep-alive comments, which break load testers."""

    def __init__(self, events: AsyncGenerator[str]) -> None:
        super().__init__(events, 200, UNBUFFERED, "text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Closing the generator cancels the request now, and not when it is garbage-collected.
        async with contextlib.aclosing(self._events):
            await super().__call__(scope, receive, send)


async def encode_events(
    response: EventBuilder, outputs: AsyncGenerator[TokenOutput], output_queue: OutputQueue
) -> AsyncGenerator[str]:
    """Yields the response as server-sent events.

    An event with a `type` gets an `event:` line, as /v1/responses and /v1/messages need. Other
    streams end in [DONE]. Tokens that are already queued go out in one write, because a write costs
    as much as formatting a token.
    """
    last: Json = {}
    frames: list[str] = []
    try:
        async with contextlib.aclosing(outputs):
            async for event in response.events(outputs):
                if event:
                    frames.append(encode_event(last := event))
                elif frames and (output_queue.is_empty or len(frames) >= MAX_EVENTS_PER_WRITE):
                    yield "".join(frames)
                    frames.clear()
    except Exception as error:
        last = response.failure_event(*report_failure(response.id, error, None))
        frames.append(encode_event(last))
    yield "".join(frames) + ("" if "type" in last else "data: [DONE]\n\n")


def encode_event(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
