"""POST /v1/chat/completions"""

from fastapi import FastAPI, Response

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.chat_response import ChatResponse
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post


def add_routes(app: FastAPI, service: Service) -> None:
    @post(app, "/v1/chat/completions", ChatRequest)
    async def chat_completions(body: ChatRequest) -> Response:
        reply = ChatResponse(service.accept(body), body)
        return await service.respond(body.job(service.pipeline, "response_format"), reply, body)
