"""The FastAPI application."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from vlm_server.api.http import (
    access,
    chat,
    completions,
    messages,
    models,
    playground,
    pooling,
    profiling,
    responses,
    sagemaker,
    tokens,
    unserved,
)
from vlm_server.api.http.admission import AdmissionControl
from vlm_server.api.http.connection import drain_before_close
from vlm_server.api.http.errors import handle_errors, with_request_ids
from vlm_server.api.http.json_body import BodyParser
from vlm_server.api.http.service import Service
from vlm_server.llm.pipeline import Pipeline
from vlm_server.settings.settings import Settings


def create_app(pipeline: Pipeline, settings: Settings) -> FastAPI:
    # FastAPI's documentation pages are turned off, because they load scripts from other hosts.
    app = FastAPI(title="vlm-server", version=version("vlm-server"), docs_url=None, redoc_url=None)
    admission = AdmissionControl(pipeline.engine, settings, pipeline.deployment.limits.max_num_seqs)
    app.state.body_parser = BodyParser()
    app.state.handlers = {}  # each POST route's handler by path, for /invocations
    service = Service(pipeline, admission, settings.served_model_name or [settings.model])
    add_middleware_stack(app, admission, settings, service.metrics.count_failure)
    task_routes = (pooling,) if pipeline.pooling else (chat, completions, messages, responses)
    for routes in *task_routes, tokens, unserved:
        routes.add_routes(app, service)
    sagemaker.add_routes(app)
    playground.add_routes(app)
    models.add_routes(app, service, settings.model)
    if settings.profiler_config is not None:
        profiling.add_routes(app, service)

    @app.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": app.version}

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        return Response(status_code=503 if admission.unavailable_reason else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def add_middleware_stack(
    app: FastAPI,
    admission: AdmissionControl,
    settings: Settings,
    count_failure: Callable[[int], None],
) -> None:
    """Adds the middleware that runs before every route. The one added last runs first."""
    app.state.admission = admission
    refuse = handle_errors(app, count_failure)
    app.add_middleware(admission.middleware, refuse)
    access.add_access_control(app, settings, refuse)
    app.add_middleware(drain_before_close)
    app.add_middleware(with_request_ids, refuse)
