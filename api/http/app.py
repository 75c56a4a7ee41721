"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI, Response

from vlm_server.api.http import chat, models
from vlm_server.api.http.errors import handle_errors
from vlm_server.llm import AsyncLLM
from vlm_server.settings.settings import Settings


def create_app(llm: AsyncLLM, settings: Settings) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="vlm-server", version=version("vlm-server"), docs_url=None, redoc_url=None)
    names = settings.served_model_name or [settings.model]
    handle_errors(app)
    app.include_router(chat.routes(llm, names))
    app.include_router(models.routes(names, settings.model, llm.max_model_len))

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if llm.healthy else 503)

    return app
