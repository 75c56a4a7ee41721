"""The page at /, its files under /playground/, and POST /tokenize/media, which it counts with."""

from pathlib import Path

from fastapi import FastAPI, HTTPException, Response
from fastapi.responses import FileResponse, JSONResponse

from vlm_server.api.http.chat_request import Conversation
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.tools.accounting import layout_cost

STATIC = Path(__file__).with_name("static")
HEADERS = {
    # The browser then refuses other hosts, inline scripts, and any string that is set as HTML.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could mix old files with new
}


def add_routes(app: FastAPI, service: Service) -> None:
    files = {path.name: path for path in STATIC.iterdir()}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(files["index.html"], headers=HEADERS)

    @app.get("/playground/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers=HEADERS)

    # Not under /playground/, which needs no key.
    @post(app, "/tokenize/media", Conversation)
    async def tokenize_media(body: Conversation) -> Response:
        service.accept(body)
        draft = await service.pipeline.prompts.from_chat(body.chat())
        media = [
            {"param": figure.param} | layout_cost(service.pipeline.deployment, figure.layout)
            for figure in draft.figures
        ]
        return JSONResponse({"media": media})
