"""POST /tokenize, /tokenize/media and /detokenize. None runs the model, or decodes an image."""

import asyncio

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from vlm_server.api.http.chat_request import MAX_MESSAGES, Conversation, Message
from vlm_server.api.http.protocol import Body
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.prompt.budget import RequestBudget
from vlm_server.tools.accounting import layout_cost
from vlm_server.types.errors import RequestError

MAX_TOKENS = 1_000_000


class TokenizeRequest(Conversation):
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True  # applies to `prompt`; a chat template writes its own
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: list[int] = Field(max_length=MAX_TOKENS, fail_fast=True)


def add_routes(app: FastAPI, service: Service) -> None:
    prompts, vocabulary = service.pipeline.prompts, service.pipeline.vocabulary
    deployment = service.pipeline.deployment

    @post(app, "/tokenize", TokenizeRequest)
    async def tokenize(body: TokenizeRequest, budget: RequestBudget) -> Response:
        service.accept(body)
        if (body.prompt is None) != bool(body.messages):
            raise RequestError("give either prompt or messages")
        if body.prompt is None:
            tokenized = await prompts.from_chat(body.chat(), budget)
        else:
            tokenized = await prompts.from_text(
                body.prompt, budget, add_special_tokens=body.add_special_tokens, must_fit=False
            )
        ids = tokenized.token_ids
        spellings = (
            await asyncio.to_thread(list, map(vocabulary.spelling, ids))
            if body.return_token_strs
            else None
        )
        context = deployment.limits.max_model_len
        return JSONResponse(
            {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": spellings}
        )

    @post(app, "/tokenize/media", Conversation)
    async def tokenize_media(body: Conversation, budget: RequestBudget) -> Response:
        service.accept(body)
        media_items = (await prompts.from_chat(body.chat(), budget)).media_items
        media = [
            {"param": item.param} | layout_cost(deployment, item.layout) for item in media_items
        ]
        return JSONResponse({"media": media})

    @post(app, "/detokenize", DetokenizeRequest)
    async def detokenize(body: DetokenizeRequest, budget: RequestBudget) -> Response:
        service.accept(body)
        prompts.check_ids(body.tokens, "tokens")
        return JSONResponse({"prompt": await asyncio.to_thread(vocabulary.decoded, body.tokens)})
