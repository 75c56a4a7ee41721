"""Reading a request's body, and noticing that its client has left."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from vlm_server.settings.keys import first_fault
from vlm_server.types.errors import RequestError

MAX_BODY_BYTES = 256 << 20

Shape = TypeVar("Shape", bound=BaseModel)
Handler = Callable[[Shape], Coroutine[Any, Any, Response]]


def post(app: FastAPI, path: str, shape: type[Shape]) -> Callable[[Handler[Shape]], None]:
    """Adds a route whose handler is cancelled if the client leaves."""

    def add(handler: Handler[Shape]) -> None:
        async def endpoint(request: Request) -> Response:
            body = validated(shape, parsed(await _read(request)))
            return await _while_connected(request, handler(body))

        schema = shape.model_json_schema()
        content = {"application/json": {"schema": _inlined(schema, schema.pop("$defs", {}))}}
        described = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=handler.__name__, openapi_extra=described)(endpoint)

    return add


def parsed(data: bytes) -> dict[str, Any]:
    """This parser limits nesting, and refuses NaN and half of a surrogate pair."""
    try:
        fields = from_json(data.decode(json.detect_encoding(data)), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


def validated(shape: type[Shape], fields: dict[str, Any]) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        param, cause = first_fault(error)
        raise RequestError(cause, param or None) from None


async def _read(request: Request) -> bytes:
    """Whatever the Content-Type says: `curl -d` calls JSON a form."""
    declared, size, blocks = int(request.headers.get("content-length", 0)), 0, []
    async for block in request.stream():
        blocks.append(block)
        if max(declared, size := size + len(block)) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    return b"".join(blocks)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items()}
