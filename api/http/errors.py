"""Failures in OpenAI's shape."""

import json
import logging
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vlm_server.types.errors import EngineError, RequestError

CLIENT_LEFT = 499  # nginx's status; only a log can show it

log = logging.getLogger(__name__)


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    param = code = None
    if isinstance(error, RequestError):
        message, param, code = str(error), error.param, error.code
        # LangChain looks for the code in the SDK's exception, whose text has only the message.
        message += f" ({code})" if code else ""
        status = 404 if code == "model_not_found" else 400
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


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        status, body = error_body(error)
        # Not the message, nor the path as it was sent: either can quote the user.
        route = getattr(request.scope.get("route"), "path", "unknown")
        log.info("failed status=%d route=%s code=%s", status, route, body["error"]["code"])
        return Response(
            json.dumps(body), status, getattr(error, "headers", None), "application/json"
        )

    for kind in (RequestError, HTTPException, ClientDisconnect, EngineError, Exception):
        app.add_exception_handler(kind, respond)
