"""POST /v1/chat/completions"""

from fastapi import FastAPI, Response

from vlm_server.api.http.chat_reply import ChatReply
from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post


def add_routes(app: FastAPI, service: Service) -> None:
    pipeline = service.pipeline

    @post(app, "/v1/chat/completions", ChatRequest)
    async def chat_completions(body: ChatRequest) -> Response:
        reply = ChatReply(service.accept(body), body)
        chat = body.chat(cache_salt=body.cache_salt)
        sampling, tools = body.sampling(pipeline.sampling_defaults), body.tool_use()
        job = pipeline.chat_job(
            chat, sampling, tools, body.format_param, body.truncate_prompt_tokens
        )
        return await service.respond(job, reply, body.stream, body.claim)
