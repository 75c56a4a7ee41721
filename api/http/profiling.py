"""POST /start_profile and /stop_profile"""

from fastapi import FastAPI

from vlm_server.api.http.protocol import Json
from vlm_server.api.http.service import Service
from vlm_server.types.errors import EngineError


def add_routes(app: FastAPI, service: Service) -> None:
    async def switch(on: bool) -> Json:
        capture = await service.pipeline.engine.profile(on)
        if capture.failure:
            raise EngineError(capture.failure)
        return {"trace": capture.trace, "steps": capture.steps}

    @app.post("/start_profile")
    async def start_profile() -> Json:
        return await switch(on=True)

    @app.post("/stop_profile")
    async def stop_profile() -> Json:
        return await switch(on=False)
