"""Failures in OpenAI's shape."""

import json
import logging
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from vlm_server.types.errors import EngineError, RequestError

CLIENT_LEFT = 499  # nginx's status; only a log can show it
STATUS_BY_CODE = {
    "invalid_api_key": 401,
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

Refuse = Callable[[Scope, Exception], Response]

log = logging.getLogger(__name__)


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    param = code = None
    if isinstance(error, RequestError):
        message, param, code = str(error), error.param, error.code
        # LangChain looks for the code in the SDK's exception, whose text has only the message.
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


def handle_errors(app: FastAPI, count: Callable[[int], None]) -> Refuse:
    """Gives the way to answer with an error outside a route. `count` is told each status."""

    def refuse(scope: Scope, error: Exception) -> Response:
        status, body = error_body(error)
        # Not the message, nor the path as it was sent: either can quote the user.
        route = getattr(scope.get("route"), "path", "unknown")
        log.info("failed status=%d route=%s code=%s", status, route, body["error"]["code"])
        count(status)
        headers = getattr(error, "headers", None) or HEADERS_BY_STATUS.get(status)
        return Response(json.dumps(body), status, headers, "application/json")

    async def respond(request: Request, error: Exception) -> Response:
        return refuse(request.scope, error)

    for kind in (RequestError, HTTPException, ClientDisconnect, EngineError, Exception):
        app.add_exception_handler(kind, respond)
    return refuse
