"""Reads a request's body within limits, and cancels the request when its client disconnects."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from vlm_server.api.http.admission import AdmissionControl
from vlm_server.api.http.json_body import BodyParser
from vlm_server.api.http.protocol import Body, Json
from vlm_server.api.http.request_log import adopt_request_id
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.unknown import UnknownNames
from vlm_server.settings.keys import first_validation_error
from vlm_server.types.errors import RequestError

MAX_BODY_BYTES = 256 << 20
# The maximum number of JSON values in a body. A value as short as two bytes becomes a Python
# object, and the parser holds the GIL until it has built them all.
MAX_VALUES = 2_000_000
VALUE_BYTES = 64  # estimated memory of one parsed value
MIN_UPLOAD_BYTES_PER_SECOND = 8 << 10

Validated = TypeVar("Validated", bound=BaseModel)
RequestBody = TypeVar("RequestBody", bound=Body)
Handler = Callable[[RequestBody, RequestBudget], Coroutine[Any, Any, Response]]
FieldsHandler = Callable[[Request, Json], Coroutine[Any, Any, Response]]


def post(
    app: FastAPI, path: str, body_type: type[RequestBody]
) -> Callable[[Handler[RequestBody]], None]:
    """Adds a route. Its handler gets the body and the budget, and is cancelled on disconnect."""
    admission: AdmissionControl = app.state.admission
    unknown = UnknownNames()

    def add(handler: Handler[RequestBody]) -> None:
        async def handle(request: Request, fields: Json) -> Response:
            budget: RequestBudget = request.scope["budget"]
            body = validated(body_type, fields)
            unknown.note(body.unknown_names, path)
            body.request_id = request.scope["request_id"]
            # Queue slots are taken after the body is read, so a slow upload holds none.
            budget.reserve_slots(min(max(1, body.num_sequences), admission.max_slots_per_request))
            return await while_connected(request, handler(body, budget))

        schema = body_type.model_json_schema()
        post_fields(app, path, handler.__name__, _inlined(schema, schema.pop("$defs", {})), handle)

    return add


def post_fields(app: FastAPI, path: str, name: str, schema: Json, handler: FieldsHandler) -> None:
    """Adds a route whose handler gets the body's fields before they are validated."""
    admission: AdmissionControl = app.state.admission
    parser: BodyParser = app.state.body_parser

    async def endpoint(request: Request) -> Response:
        budget: RequestBudget = request.scope["budget"]
        async with admission.admitted():
            fields = await parser.parse(await read_body(request, budget, admission.client_timeout))
            adopt_request_id(request.scope, fields)
            return await handler(request, fields)

    described = {"required": True, "content": {"application/json": {"schema": schema}}}
    app.post(path, name=name, openapi_extra={"requestBody": described})(endpoint)
    app.state.handlers[path] = handler


def validated(body_type: type[Validated], fields: dict[str, Any]) -> Validated:
    try:
        return body_type.model_validate(fields)
    except ValidationError as error:
        param, cause = first_validation_error(error)
        raise RequestError(cause, param or None) from None


async def read_body(request: Request, budget: RequestBudget, client_timeout: float) -> bytearray:
    """Reads the body whatever its Content-Type, because `curl -d` labels JSON as a form.

    Bytes are charged to the budget as they arrive, since a client can declare a Content-Length and
    send nothing.
    """
    _check_size(declared := int(request.headers.get("content-length", 0)))
    budget.check_bytes_fit(declared)
    data, values, clock = bytearray(), 0, asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(client_timeout) as limit:
            began = clock()
            async for block in request.stream():
                _check_size(len(data) + len(block))
                values += (delimiters := sum(map(block.count, (b",", b"[", b"{"))))
                if values > MAX_VALUES:
                    cause = f"the body has more than {MAX_VALUES:,} commas and opening brackets"
                    raise HTTPException(413, cause)
                budget.reserve_bytes(len(block) + delimiters * VALUE_BYTES)
                data += block
                # Only an upload that keeps to the minimum rate moves its deadline along.
                earned = began + len(data) / MIN_UPLOAD_BYTES_PER_SECOND
                limit.reschedule(min(clock(), earned) + client_timeout)
    except TimeoutError:
        raise HTTPException(408, "the body came too slowly") from None
    return data


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


async def while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Runs `work`, and cancels it if the client disconnects. The body must have been read."""
    working, disconnect = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        disconnect.cancel()


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """Replaces each $ref in a JSON schema by its definition."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items()}
