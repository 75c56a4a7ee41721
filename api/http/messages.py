"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API, served as a chat."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.messages_history import History
from vlm_server.api.http.messages_request import MessagesRequest, with_request_param
from vlm_server.api.http.messages_response import MessagesResponse
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.prompt.budget import RequestBudget
from vlm_server.types.errors import RequestError


def add_routes(app: FastAPI, service: Service) -> None:
    @post(app, "/v1/messages", MessagesRequest)
    async def messages(body: MessagesRequest, budget: RequestBudget) -> Response:
        model = service.accept(body)
        async with _as_chat(body) as chat:
            max_model_len = service.pipeline.deployment.limits.max_model_len
            response = MessagesResponse(model, body, chat.include_reasoning, max_model_len)
            job = chat.job(service.pipeline, budget, "output_config.format")
            return await service.respond(job, response, chat, budget)

    @post(app, "/v1/messages/count_tokens", MessagesRequest)
    async def count_tokens(body: MessagesRequest, budget: RequestBudget) -> Response:
        service.accept(body)
        async with _as_chat(body) as chat:
            tokenized = await service.pipeline.prompts.from_chat(chat.chat(), budget)
        return JSONResponse({"input_tokens": len(tokenized.token_ids)})


@contextlib.asynccontextmanager
async def _as_chat(body: MessagesRequest) -> AsyncIterator[ChatRequest]:
    """Yields the equivalent chat request. Errors about it name the field that was sent."""
    history = await asyncio.to_thread(History, body.system, body.messages)
    try:
        yield body.as_chat(history)
    except RequestError as error:
        raise with_request_param(error, history) from None
