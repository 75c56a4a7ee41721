"""GET /v1/models, and the check of a request's model name."""

import time
from typing import Any

from fastapi import APIRouter

from vlm_server.types.errors import RequestError


def routes(names: list[str], root: str, max_model_len: int) -> APIRouter:
    router = APIRouter()
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vlm-server",
        "root": root,
        "max_model_len": max_model_len,
    }

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": name} | card for name in names]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return {"id": served_name(name, names)} | card

    return router


def served_name(asked: str | None, names: list[str]) -> str:
    if asked and asked not in names:
        message = f"The model {asked[:200]!r} does not exist. This server has {names[0]!r}."
        raise RequestError(message, "model", "model_not_found")
    return asked or names[0]
