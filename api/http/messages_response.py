"""Builds a message in Anthropic's format, whole or as stream events."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from pydantic_core import from_json

from vlm_server.api.http.errors import anthropic_error
from vlm_server.api.http.messages_history import signature_of
from vlm_server.api.http.messages_request import MessagesRequest
from vlm_server.api.http.protocol import Json
from vlm_server.api.http.request_log import new_id
from vlm_server.chat_formats.deltas import Delta
from vlm_server.output.processor import TokenOutput, Usage


class TextBlock:
    """An entry of the message's `content`. `delta` and `last_deltas` are for its stream events."""

    kind = "content"  # the kind of the parser's deltas that belong in this block

    def __init__(self) -> None:
        self.texts: list[str] = []

    def empty(self) -> Json:
        return {"type": "text", "text": ""}

    def whole(self) -> Json:
        return self.empty() | {"text": "".join(self.texts)}

    def delta(self, text: str) -> Json:
        return {"type": "text_delta", "text": text}

    def last_deltas(self) -> Iterator[Json]:
        yield from ()


class ThinkingBlock(TextBlock):
    kind = "reasoning"

    def __init__(self, is_omitted: bool) -> None:
        super().__init__()
        self._is_omitted = is_omitted

    def empty(self) -> Json:
        return {"type": "thinking", "thinking": "", "signature": ""}

    def whole(self) -> Json:
        text = "".join(self.texts)
        shown, hidden = ("", text) if self._is_omitted else (text, "")
        return self.empty() | {"thinking": shown, "signature": signature_of(hidden)}

    def delta(self, text: str) -> Json:
        return {"type": "thinking_delta", "thinking": "" if self._is_omitted else text}

    def last_deltas(self) -> Iterator[Json]:
        yield {"type": "signature_delta", "signature": self.whole()["signature"]}


class ToolUseBlock(TextBlock):
    """A tool call.

    Its input is held back until it is complete, because clients raise on invalid JSON. A tool with
    `eager_input_streaming` gets it as it is generated.
    """

    kind = "arguments"

    def __init__(self, name: str, is_eager: bool) -> None:
        super().__init__()
        self._id, self._name, self._is_eager = new_id("toolu_"), name, is_eager

    def empty(self) -> Json:
        return {"type": "tool_use", "id": self._id, "name": self._name, "input": {}}

    def whole(self) -> Json:
        return self.empty() | {"input": _as_object("".join(self.texts))}

    def delta(self, text: str) -> Json:
        # An empty delta shows a client that the stream has not stalled.
        return {"type": "input_json_delta", "partial_json": text if self._is_eager else ""}

    def last_deltas(self) -> Iterator[Json]:
        if not self._is_eager:
            text = json.dumps(self.whole()["input"], ensure_ascii=False)
            yield {"type": "input_json_delta", "partial_json": text}


class MessagesResponse:
    def __init__(
        self, model: str, body: MessagesRequest, include_reasoning: bool, max_model_len: int
    ) -> None:
        self.id = body.request_id
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._max_tokens, self._max_model_len = body.max_tokens, max_model_len
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}
        display = body.thinking.display if body.thinking else None
        self._omits_thinking = display == "omitted" or not include_reasoning
        self._blocks: list[TextBlock] = []

    async def whole(self, outputs: AsyncIterator[TokenOutput]) -> Json:
        async for output in outputs:
            for delta in output.deltas:
                self._add(delta)
        content = [block.whole() for block in self._blocks or [TextBlock()]]
        return self._message(content, self._ending(output), output.usage)

    async def events(self, outputs: AsyncIterator[TokenOutput]) -> AsyncGenerator[Json | None]:
        async for output in outputs:
            if output.is_first:  # only the engine knows how many of the prompt's tokens were cached
                ending = {"stop_reason": None, "stop_sequence": None}
                yield {"type": "message_start", "message": self._message([], ending, output.usage)}
            for delta in output.deltas:
                for event in self._events_of(delta):
                    yield event
            yield None
        if not self._blocks:
            for event in self._events_of(Delta("content", "")):
                yield event
        for event in self._closing(len(self._blocks) - 1):
            yield event
        yield {
            "type": "message_delta",
            "delta": self._ending(output),
            "usage": _usage(output.usage),
        }
        yield {"type": "message_stop"}

    def failure_event(self, status: int, body: Json) -> Json:
        return anthropic_error(status, body, self.id)

    def _add(self, delta: Delta) -> bool:
        """Adds the delta to its block, and returns whether that block is new."""
        if delta.kind == "name":
            self._blocks.append(ToolUseBlock(delta.text, delta.text in self._eager_tools))
            return True
        if is_new := not self._blocks or self._blocks[-1].kind != delta.kind:
            is_thinking = delta.kind == "reasoning"
            self._blocks.append(ThinkingBlock(self._omits_thinking) if is_thinking else TextBlock())
        self._blocks[-1].texts.append(delta.text)
        return is_new

    def _events_of(self, delta: Delta) -> Iterator[Json]:
        is_new = self._add(delta)
        index, block = len(self._blocks) - 1, self._blocks[-1]
        if is_new and index:
            yield from self._closing(index - 1)
        if is_new:
            yield {"type": "content_block_start", "index": index, "content_block": block.empty()}
        if delta.kind != "name":
            yield {"type": "content_block_delta", "index": index, "delta": block.delta(delta.text)}

    def _closing(self, index: int) -> Iterator[Json]:
        for delta in self._blocks[index].last_deltas():
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def _message(self, content: list[Json], ending: Json, usage: Usage) -> Json:
        return self._head | {"content": content} | ending | {"usage": _usage(usage)}

    def _ending(self, last: TokenOutput) -> Json:
        if last.finish_reason == "length":
            # The server's max_new_tokens can end an answer before either limit.
            length = last.usage.completion_tokens
            is_full = last.usage.prompt_tokens + length >= self._max_model_len
            is_cut_short = is_full and length != self._max_tokens
            reason = "model_context_window_exceeded" if is_cut_short else "max_tokens"
        elif last.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_reason else "end_turn"
        stop_sequence = last.stop_reason if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}


def _as_object(arguments: str) -> Json:
    """Parses a call's arguments. Malformed ones are wrapped, so that no tool runs on a guess."""
    with contextlib.suppress(ValueError):
        if isinstance(value := from_json(arguments or "{}"), dict):
            json.dumps(value, allow_nan=False)  # raises on a number such as 1e999
            return value
    return {"arguments": arguments}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
