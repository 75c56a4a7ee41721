"""POST /v1/chat/completions"""

from fastapi import FastAPI, Response

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.chat_response import ChatResponse
from vlm_server.api.http.prompt_logprobs import reserve_prompt_logprobs
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.llm.pipeline import GenerationJob
from vlm_server.prompt.budget import RequestBudget


def add_routes(app: FastAPI, service: Service) -> None:
    @post(app, "/v1/chat/completions", ChatRequest)
    async def chat_completions(body: ChatRequest, budget: RequestBudget) -> Response:
        response = ChatResponse(service.accept(body), body)
        return await service.respond(prepare(body, response, budget), response, body, budget)

    async def prepare(
        body: ChatRequest, response: ChatResponse, budget: RequestBudget
    ) -> GenerationJob:
        job = await body.job(service.pipeline, budget, "response_format")
        reserve_prompt_logprobs(job, budget, "prompt_logprobs")
        if body.return_token_ids:
            response.prompt_ids = [job.prompts[0].token_ids.tolist()]
        return job
