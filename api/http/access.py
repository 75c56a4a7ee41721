"""Who may call: the API keys, and other origins' pages."""

import secrets

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from vlm_server.api.http.cross_site import refusing_other_sites
from vlm_server.api.http.errors import Refuse
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError

OPEN_PATHS = ("/health", "/metrics", "/")
OPEN_FOLDER = "/playground/"


def guard(app: FastAPI, settings: Settings, refuse: Refuse) -> None:
    if settings.api_keys:
        app.add_middleware(_wanting_key, settings.api_keys, refuse)
    if settings.allowed_origins:  # before the key: a preflight has none, and a page may read a 401
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    app.add_middleware(refusing_other_sites, settings, refuse)


def _wanting_key(app: ASGIApp, keys: list[str], refuse: Refuse) -> ASGIApp:
    """It goes by what is open, so a new route is guarded without a word."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(scope) or _has_key(scope, keys):
            await app(scope, receive, send)
        else:
            cause = "this needs the server's API key, as 'Authorization: Bearer KEY'"
            await refuse(scope, RequestError(cause, code="invalid_api_key"))(scope, receive, send)

    return guarded


def _is_open(scope: Scope) -> bool:
    is_public = scope["path"] in OPEN_PATHS or scope["path"].startswith(OPEN_FOLDER)
    return is_public and scope["method"] in ("GET", "HEAD")  # a POST would take a place


def _has_key(scope: Scope, keys: list[str]) -> bool:
    scheme, _, token = Headers(scope=scope).get("authorization", "").strip().partition(" ")
    matches = [secrets.compare_digest(token.strip().encode(), key.encode()) for key in keys]
    return any(matches) and scheme.lower() == "bearer"
