"""POST /v1/chat/completions"""

from fastapi import FastAPI, Response

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.chat_response import ChatResponse
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.prompt.budget import RequestBudget


def add_routes(app: FastAPI, service: Service) -> None:
    @post(app, "/v1/chat/completions", ChatRequest)
    async def chat_completions(body: ChatRequest, budget: RequestBudget) -> Response:
        response = ChatResponse(service.accept(body), body)
        job = body.job(service.pipeline, budget, "response_format")
        return await service.respond(job, response, body, budget)
