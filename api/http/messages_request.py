"""The body of POST /v1/messages, and its translation into a chat request."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema, model_validator

from vlm_server.api.http import foreign_fields
from vlm_server.api.http.chat_request import CHAT_FIELDS, MAX_MESSAGES, ChatRequest, Function
from vlm_server.api.http.foreign_fields import Unsupported
from vlm_server.api.http.messages_history import History
from vlm_server.api.http.protocol import Body, Json, JsonObject, ResponseFormat
from vlm_server.api.http.transport import validated
from vlm_server.prompt.messages import Effort
from vlm_server.types.errors import RequestError

# Anthropic's fields that do not change the answer.
IGNORED = frozenset(
    {"cache_control", "diagnostics", "inference_geo", "speed", "billing_policy"}
    | {"anthropic_version", "anthropic_beta", "betas", "user_profile_id", "workspace_id"}
)
# This route's names for the chat request's fields, for errors.
PARAMS = {
    "stop": "stop_sequences",
    "thinking_token_budget": "thinking.budget_tokens",
    "response_format": "output_config.format",
}
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# These schemas are only for the OpenAPI document. messages_history.py validates the blocks.
CONTENT_SCHEMA = {"type": ["string", "array"], "items": {"type": "object", "required": ["type"]}}
MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role", "content"],
    "properties": {"role": {"enum": ["user", "assistant", "system"]}, "content": CONTENT_SCHEMA},
}


class Tool(Function):
    input_examples: list[Json] = Field([], fail_fast=True)
    eager_input_streaming: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_custom(cls, data: Any) -> Any:
        if isinstance(data, dict) and (kind := data.get("type")) not in (None, "custom"):
            raise ValueError(
                f"{str(kind)[:40]!a} is not supported; a tool needs its own input_schema"
            )
        return data

    def as_chat(self) -> Json:
        function = self.model_dump(include=set(Function.model_fields))
        if self.input_examples:
            examples = f"Example inputs: {json.dumps(self.input_examples, ensure_ascii=False)}"
            function["description"] = "\n".join(filter(None, (self.description, examples)))
        return {"function": function}


class ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(JsonObject):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputConfig(JsonObject):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class ContextEdit(JsonObject):
    type: Literal["clear_thinking_20251015"]
    keep: Any = None


class ContextManagement(JsonObject):
    edits: list[ContextEdit] = Field([], fail_fast=True)


class MessagesRequest(Body):
    """The Messages API's own fields. Any other field is passed on to the chat request."""

    unsupported: ClassVar[Unsupported] = foreign_fields.MESSAGES

    messages: list[Annotated[Any, WithJsonSchema(MESSAGE_SCHEMA)]] = Field(
        min_length=1, max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    system: Annotated[Any, WithJsonSchema(CONTENT_SCHEMA)] = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] = Field([], fail_fast=True)
    stream: bool = False
    tools: list[Tool] = Field([], max_length=1024, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # output_config.format, as its beta named it
    context_management: ContextManagement = ContextManagement()

    @property
    def unknown_names(self) -> set[str]:
        return super().unknown_names - CHAT_FIELDS - IGNORED

    def as_chat(self, history: History) -> ChatRequest:
        choice, thinking = self.tool_choice, self.thinking
        output_format = self.output_config.format or self.output_format
        keeps_thinking = any(
            edit.keep in ("all", {"type": "all"}) for edit in self.context_management.edits
        )
        translated = {
            "model": self.model,
            "messages": history.messages,
            "continue_final_message": history.is_prefilled,
            "max_tokens": self.max_tokens,
            "stop_sequences": self.stop_sequences,
            "stream": self.stream,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": TOOL_CHOICES.get(choice.type, {"name": choice.name}),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "enable_thinking": thinking.type != "disabled" if thinking else None,
            "thinking_token_budget": (
                thinking.budget_tokens if thinking and thinking.type == "enabled" else None
            ),
            "preserve_thinking": keeps_thinking or None,
            "reasoning_effort": self.output_config.effort,
            "response_format": output_format.model_dump(by_alias=True) if output_format else None,
        }
        given = {name: value for name, value in translated.items() if value is not None}
        chat = validated(ChatRequest, (self.model_extra or {}) | given)
        chat.refuse_unsupported()
        return chat


def with_request_param(error: RequestError, history: History) -> RequestError:
    """Returns an error about the chat request with the field's name in the Messages API."""
    if error.param is None:
        return error
    param = PARAMS.get(error.param) or history.request_param(error.param)
    return RequestError(str(error).removeprefix(f"{error.param}: "), param, error.code)
