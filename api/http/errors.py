"""Turns exceptions into error responses: Anthropic's format on /v1/messages, else OpenAI's."""

import json
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlm_server.api.http.request_log import log_crash, log_failure, request_id_for
from vlm_server.types.errors import EngineError, RequestError

CLIENT_LEFT = 499  # nginx's status for a disconnected client; it appears only in our log
STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "host_not_allowed": 403,
    "origin_not_allowed": 403,
    "model_not_found": 404,
    "request_too_large": 413,
    "nan_logits": 500,
    "overloaded": 503,
}
HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
EXPECTED = RequestError, HTTPException, ClientDisconnect, EngineError

Refuse = Callable[[Scope, Exception], Response]


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    param = code = None
    if isinstance(error, RequestError):
        message, param, code = str(error), error.param, error.code
        # Append the code to the message, because LangChain searches the exception's text for it.
        message += f" ({code})" if code else ""
        status = STATUS_BY_CODE.get(code or "", 400)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ClientDisconnect):
        status, message = CLIENT_LEFT, "the client closed the connection"
    elif isinstance(error, EngineError):
        status, message = 503, str(error)
    else:
        status, message = 500, "the server failed; its log has the cause"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def is_anthropic(scope: Scope) -> bool:
    return f"{scope['path']}/".startswith("/v1/messages/")


def anthropic_error(status: int, body: dict[str, Any], request_id: str) -> dict[str, Any]:
    """Translates an error's body into Anthropic's format."""
    message = body["error"]["message"]
    if body["error"]["code"] == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # Anthropic's words, which its clients match
    error = {"type": ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": error, "request_id": request_id}


def responses_error(body: dict[str, Any], sequence_number: int) -> dict[str, Any]:
    """Translates an error's body into the event that ends a stream of /v1/responses."""
    return {**body, **body["error"], "type": "error", "sequence_number": sequence_number}


def report_failure(
    request_id: str, error: Exception, route: str | None
) -> tuple[int, dict[str, Any]]:
    """Logs a failure, and returns its status and body. `route` is None once a stream has begun."""
    status, body = error_body(error)
    if not isinstance(error, EXPECTED):
        log_crash(request_id, error)
    fields = body["error"]
    where = f"status={status} route={route}" if route else "in mid-stream"
    message = fields["message"].removesuffix(f" ({fields['code']})")
    log_failure(request_id, where, message, fields["param"], fields["code"])
    return status, body


def handle_errors(app: FastAPI, count: Callable[[int], None]) -> Refuse:
    """Installs the exception handlers, and returns a function that builds an error response.

    Middleware uses that function, since it runs outside the handlers. `count` is called with the
    status of each error.
    """

    def refuse(scope: Scope, error: Exception) -> Response:
        # The route's pattern is logged, because the path as sent is user text.
        route = getattr(scope.get("route"), "path", "unknown")
        status, body = report_failure(scope["request_id"], error, route)
        count(status)
        if is_anthropic(scope):
            body = anthropic_error(status, body, scope["request_id"])
        headers = getattr(error, "headers", None) or HEADERS_BY_STATUS.get(status)
        return Response(json.dumps(body), status, headers, "application/json")

    async def respond(request: Request, error: Exception) -> Response:
        return refuse(request.scope, error)

    for kind in EXPECTED:
        app.add_exception_handler(kind, respond)
    return refuse


def with_request_ids(app: ASGIApp, refuse: Refuse) -> ASGIApp:
    """Middleware that gives each request its id, and sends the id with any response.

    It also handles unexpected exceptions, since uvicorn would log their messages and no id.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        scope["request_id"] = request_id_for(scope)  # a `request_id` in the body replaces it
        has_started = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                names = [b"x-request-id"] + [b"request-id"] * is_anthropic(scope)
                ids = [(name, scope["request_id"].encode()) for name in names]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        except Exception as error:
            if has_started:
                report_failure(scope["request_id"], error, None)
            else:
                await refuse(scope, error)(scope, receive, send_with_id)

    return serve
