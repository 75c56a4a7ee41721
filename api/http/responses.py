"""POST /v1/responses, without stored state."""

import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from fastapi import FastAPI, Response

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.errors import responses_error
from vlm_server.api.http.protocol import Json
from vlm_server.api.http.request_log import new_id
from vlm_server.api.http.responses_request import ResponsesRequest
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.chat_formats.deltas import Delta
from vlm_server.output.processor import TokenOutput, Usage
from vlm_server.prompt.budget import RequestBudget

# The fixed fields of each kind of output item. `id` holds the prefix of its id.
HEADS: dict[str, Json] = {
    "reasoning": {"id": "rs_", "type": "reasoning", "summary": []},
    "content": {"id": "msg_", "type": "message", "role": "assistant"},
    "arguments": {"id": "fc_", "type": "function_call"},
}
TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text"}
WAITING: tuple[str, Json] = "", {}  # marks the point at which the stream waits for the next token


class Item:
    """An entry of the response's `output`: reasoning, a message or a tool call."""

    def __init__(self, index: int, first: Delta) -> None:
        self.kind = "arguments" if first.kind == "name" else first.kind
        self._texts: list[str] = []
        head = HEADS[self.kind]
        self._head: Json = head | {"id": new_id(head["id"])}
        self._index = {"output_index": index}
        self._location = self._index | {"item_id": self._head["id"]}
        if self.kind == "arguments":
            self._head |= {"call_id": new_id("call_"), "name": first.text}
        else:
            self._location |= {"content_index": 0}
        self._event = TEXT_EVENTS.get(self.kind, "function_call_arguments")
        self._extra: Json = {"logprobs": []} if self.kind == "content" else {}

    def opening(self) -> Iterator[tuple[str, Json]]:
        empty: Json = {"arguments": ""} if self.kind == "arguments" else {"content": []}
        item = self._head | empty | {"status": "in_progress"}
        yield "output_item.added", self._index | {"item": item}
        if self.kind != "arguments":
            yield "content_part.added", self._location | {"part": self._part()}

    def add(self, text: str) -> tuple[str, Json]:
        self._texts.append(text)
        return f"{self._event}.delta", self._location | self._extra | {"delta": text}

    def closing(self, status: str) -> Iterator[tuple[str, Json]]:
        text = "".join(self._texts)
        body: Json = {"arguments": text, "name": self._head.get("name")}
        if self.kind == "arguments":
            yield f"{self._event}.done", self._location | body
        else:
            body = {"content": [self._part()]}
            yield f"{self._event}.done", self._location | self._extra | {"text": text}
            yield "content_part.done", self._location | {"part": self._part()}
        yield "output_item.done", self._index | {"item": self._head | body | {"status": status}}

    def _part(self) -> Json:
        notes: Json = {"annotations": []} if self.kind == "content" else {}
        return {"type": self._event, "text": "".join(self._texts)} | notes


class ResponsesResponse:
    def __init__(self, model: str, body: ResponsesRequest, chat: ChatRequest) -> None:
        self.id = body.request_id
        self._numbers = itertools.count()
        self._hidden_kind = None if chat.include_reasoning else "reasoning"
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            # mode="json" is needed because a tool's schema may hold a number such as 1e999, which
            # is parsed as infinity.
            **body.model_dump(
                mode="json", include={"instructions", "max_output_tokens", "metadata", "tools"}
            ),
            **chat.model_dump(
                mode="json", include={"tool_choice", "parallel_tool_calls", "temperature", "top_p"}
            ),
        }

    async def whole(self, tokens: AsyncIterator[TokenOutput]) -> Json:
        async for _, fields in self._named_events(tokens):
            response: Json = fields.get("response", {})
        return response

    async def events(self, tokens: AsyncIterator[TokenOutput]) -> AsyncGenerator[Json | None]:
        async for name, fields in self._named_events(tokens):
            if name:
                yield {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields
            else:
                yield None

    def failure_event(self, status: int, body: Json) -> Json:
        return responses_error(body, next(self._numbers))

    async def _named_events(
        self, tokens: AsyncIterator[TokenOutput]
    ) -> AsyncGenerator[tuple[str, Any]]:
        yield "created", {"response": self._response}
        yield "in_progress", {"response": self._response}
        yield WAITING
        output: list[Json] = []
        item: Item | None = None

        def closed(status: str) -> list[tuple[str, Json]]:
            events = list(item.closing(status)) if item else []
            output.extend(fields["item"] for _, fields in events[-1:])
            return events

        async for token in tokens:
            for delta in (delta for delta in token.deltas if delta.kind != self._hidden_kind):
                if item is None or delta.kind != item.kind:
                    events = closed("completed")
                    item = Item(len(output), delta)
                    for event in (*events, *item.opening()):
                        yield event
                if delta.kind != "name":
                    yield item.add(delta.text)
            yield WAITING
        cut_off = token.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        for event in closed(status):
            yield event
        details = {"reason": "max_output_tokens"} if cut_off else None
        ending = {"status": status, "incomplete_details": details, "usage": _usage(token.usage)}
        yield status, {"response": self._response | ending | {"output": output}}


def add_routes(app: FastAPI, service: Service) -> None:
    @post(app, "/v1/responses", ResponsesRequest)
    async def responses(body: ResponsesRequest, budget: RequestBudget) -> Response:
        model = service.accept(body)
        chat, message_params = body.as_chat()
        response = ResponsesResponse(model, body, chat)
        job = chat.job(
            service.pipeline, budget, "text.format", param="input", message_params=message_params
        )
        return await service.respond(job, response, chat, budget)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
