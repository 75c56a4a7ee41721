"""POST /v1/chat/completions"""

import contextlib
import json
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse

from vlm_server.api.http.chat_reply import ChatReply, usage_json
from vlm_server.api.http.chat_request import ChatRequest, StreamOptions
from vlm_server.api.http.errors import error_body
from vlm_server.api.http.models import served_name
from vlm_server.api.http.transport import read_body, while_connected
from vlm_server.llm import AsyncLLM
from vlm_server.output.answer import Piece
from vlm_server.types.errors import EngineError


def routes(llm: AsyncLLM, names: list[str]) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        return await while_connected(request, respond(body))

    async def respond(body: ChatRequest) -> Response:
        reply = ChatReply(served_name(body.model, names))
        body.refuse_unsupported()
        sampling = body.sampling(llm.sampling_defaults)
        messages = [message.model_dump() for message in body.messages]
        pieces = llm.generate(await llm.build_prompt(messages, body.cache_salt), sampling)
        if body.stream:
            # Load testers split on bare newlines, and take a ping for a broken chunk.
            return EventSourceResponse(
                _events(reply, pieces, body.stream_options), sep="\n", ping=0
            )
        return JSONResponse(reply.whole([piece async for piece in pieces]))

    return router


async def _events(
    reply: ChatReply, pieces: AsyncGenerator[Piece], options: StreamOptions
) -> AsyncGenerator[str]:
    try:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                # The role waits for the first token, since benchmarks time the first chunk.
                chunks = [reply.opening()] if piece.usage.completion_tokens == 1 else []
                if piece.text or piece.logprobs or piece.finish_reason:
                    chunks.append(reply.delta(piece))
                for chunk in chunks:
                    if options.continuous_usage_stats:
                        chunk["usage"] = usage_json(piece.usage)
                    yield json.dumps(chunk)
        if options.include_usage:
            yield json.dumps(reply.closing(piece.usage))
    except EngineError as error:
        yield json.dumps(error_body(error)[1])
    yield "[DONE]"
