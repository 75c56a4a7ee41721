"""Reading a request's body, and noticing that its client has left."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from vlm_server.types.errors import RequestError

MAX_BODY_BYTES = 256 << 20

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")


async def read_body(request: Request, shape: type[Body]) -> Body:
    """Whatever the Content-Type says: `curl -d` calls JSON a form."""
    declared, data = int(request.headers.get("content-length", 0)), bytearray()
    async for block in request.stream():
        data += block
        if max(declared, len(data)) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise _first_fault(error) from None


def _first_fault(error: ValidationError) -> RequestError:
    fault = error.errors(include_input=False, include_url=False)[0]
    # A name in angle brackets is a union's tag, and no part of the request.
    steps = [step for step in fault["loc"] if not str(step).startswith("<")]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return RequestError(fault["msg"].removeprefix("Value error, "), path.lstrip(".")[:200] or None)


async def while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Cancels the work if the client leaves first. The body must have been read."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
