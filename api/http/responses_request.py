"""The body of POST /v1/responses, and its translation into a chat request."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from vlm_server.api.http import foreign_fields
from vlm_server.api.http.chat_request import CHAT_FIELDS, MAX_MESSAGES, ChatRequest, Function
from vlm_server.api.http.foreign_fields import Unsupported
from vlm_server.api.http.protocol import Body, Json, JsonObject, ResponseFormat
from vlm_server.api.http.transport import validated
from vlm_server.prompt.messages import Effort, Message
from vlm_server.types.errors import RequestError


class FunctionTool(Function):
    type: Literal["function"]


class Text(JsonObject):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(JsonObject):
    effort: Effort | None = None


class ResponsesRequest(Body):
    """The Responses API's own fields. Any other field is passed on to the chat request."""

    unsupported: ClassVar[Unsupported] = foreign_fields.RESPONSES

    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[FunctionTool] = Field([], fail_fast=True)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    metadata: dict[str, str] = Field({})

    @property
    def unknown_names(self) -> set[str]:
        return super().unknown_names - CHAT_FIELDS

    def as_chat(self) -> tuple[ChatRequest, list[str]]:
        """Returns the equivalent chat request, and each message's field name for errors."""
        messages, message_params = self._messages()
        text_format = self.text.format
        # Validated here, so that an error names this route's field and not response_format.
        is_constrained = text_format.structured_outputs("text.format") is not None
        translated = {
            "model": self.model,
            "messages": messages,
            "max_completion_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump()} for tool in self.tools],
            "response_format": text_format.model_dump(by_alias=True) if is_constrained else None,
            "reasoning_effort": self.reasoning.effort,
        }
        given = {name: value for name, value in translated.items() if value is not None}
        chat = validated(ChatRequest, (self.model_extra or {}) | given)
        chat.refuse_unsupported()
        return chat, message_params

    def _messages(self) -> tuple[list[Message], list[str]]:
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        if len(items) > MAX_MESSAGES:
            raise RequestError(f"takes at most {MAX_MESSAGES} items", "input")
        messages: list[Message] = []
        message_params = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
            message_params.append("instructions")
        for number, item in enumerate(items):
            message = _message(item, f"input[{number}]")
            if messages and _is_same_turn(messages[-1], message):
                calls = _calls(messages[-1], number)
                calls += _calls(message, number)  # in place, or many calls take quadratic time
                messages[-1] |= message | ({"tool_calls": calls} if calls else {})
            else:
                messages.append(message)
                message_params.append(f"input[{number}]")
        return messages, message_params


def _message(item: Any, param: str) -> Message:
    if not isinstance(item, dict):
        raise RequestError("must be an object", param)
    kind = item.get("type") or "message"
    if kind == "message":
        return {key: value for key, value in item.items() if value is not None}
    if kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning_content": _reasoning(item, param)}
    raise RequestError(
        "must be message, function_call, function_call_output or reasoning", f"{param}.type"
    )


def _calls(message: Message, number: int) -> list[Any]:
    if not isinstance(calls := message.get("tool_calls", []), list):
        raise RequestError("tool_calls must be a list", f"input[{number}]")
    return calls


def _reasoning(item: Json, param: str) -> str:
    try:
        return "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
    except (TypeError, KeyError):
        raise RequestError("must be a list of parts with text", f"{param}.content") from None


def _is_same_turn(earlier: Message, later: Message) -> bool:
    """Whether two items belong to one assistant turn: reasoning, then text, then tool calls."""
    if not earlier.get("role") == later.get("role") == "assistant" or "reasoning_content" in later:
        return False
    is_call = later.keys() == {"role", "tool_calls"}
    return is_call or earlier.keys() == {"role", "reasoning_content"}
