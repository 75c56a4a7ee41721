"""POST /tokenize, /tokenize/media and /detokenize. None of them runs the model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from vlm_server.api.http.chat_request import MAX_MESSAGES, Conversation, Message
from vlm_server.api.http.protocol import Body, Json
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media_item import MediaItem
from vlm_server.prompt.preview import preview_url
from vlm_server.tools.accounting import layout_cost
from vlm_server.types.errors import RequestError

MAX_TOKENS = 1_000_000
THOUSANDTHS = 1000, 1000  # the scale of boxes, for a model that does not give them in pixels


class TokenizeRequest(Conversation):
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True  # applies to `prompt`; a chat template writes its own
    return_token_strs: bool = False


class MediaRequest(Conversation):
    preview: int | None = Field(None, ge=0)  # the index of the entry to draw


class DetokenizeRequest(Body):
    tokens: list[int] = Field(max_length=MAX_TOKENS, fail_fast=True)


def add_routes(app: FastAPI, service: Service) -> None:
    prompts, vocabulary = service.pipeline.prompts, service.pipeline.vocabulary
    deployment = service.pipeline.deployment
    previews = ThreadPoolExecutor(1, "previews")

    def entry(item: MediaItem) -> Json:
        scale = item.layout.size if deployment.architecture.boxes_in_pixels else THOUSANDTHS
        return {"param": item.param, "bbox_2d_scale": scale} | layout_cost(deployment, item.layout)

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

    @post(app, "/tokenize/media", MediaRequest)
    async def tokenize_media(body: MediaRequest, budget: RequestBudget) -> Response:
        service.accept(body)
        media_items = (await prompts.from_chat(body.chat(), budget)).media_items
        media = list(map(entry, media_items))
        if body.preview is not None:
            if body.preview >= len(media):
                raise RequestError(f"the request has only {len(media)} media entries", "preview")
            media[body.preview]["preview"] = await asyncio.get_running_loop().run_in_executor(
                previews, preview_url, media_items[body.preview], budget
            )
        return JSONResponse({"media": media})

    @post(app, "/detokenize", DetokenizeRequest)
    async def detokenize(body: DetokenizeRequest, budget: RequestBudget) -> Response:
        service.accept(body)
        prompts.check_ids(body.tokens, "tokens")
        return JSONResponse({"prompt": await asyncio.to_thread(vocabulary.decoded, body.tokens)})
