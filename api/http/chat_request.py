"""The body of POST /v1/chat/completions."""

from collections.abc import Awaitable
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AliasChoices, Field, WithJsonSchema, field_validator

from vlm_server.api.http import foreign_fields
from vlm_server.api.http.foreign_fields import Unsupported
from vlm_server.api.http.protocol import Body, GenerationRequest, Json, JsonObject
from vlm_server.llm.pipeline import GenerationJob, Pipeline
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.messages import ROLES, Chat, Effort, media_options
from vlm_server.prompt.output_rules import ToolUse
from vlm_server.types.errors import RequestError
from vlm_server.types.sampling import SamplingParams

ToolMode = Literal["none", "auto", "required"]
REASONING_TOKENS_BY_EFFORT = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
MAX_MESSAGES = 10_000
# These schemas only describe the common forms in the OpenAPI document. prompt/parts.py accepts many
# more.
PART_SCHEMAS = [
    {"type": "object", "required": ["type", kind], "properties": {"type": {"const": kind}, kind: v}}
    for kind, v in {
        "text": {"type": "string"},
        "image_url": {"type": "object", "properties": {"url": {"type": "string"}}},
        "video_url": {"type": "object", "properties": {"url": {"type": "string"}}},
        "file": {"type": "object", "properties": {"file_data": {"type": "string"}}},
    }.items()
]
MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"enum": ROLES},
        "content": {"type": ["string", "array", "null"], "items": {"anyOf": PART_SCHEMAS}},
    },
}
Message = Annotated[Any, WithJsonSchema(MESSAGE_SCHEMA)]
# The fields of a tool that the chat template does not get, in the form of pydantic's `exclude`.
NOT_IN_PROMPT: Any = {"strict": True, "function": {"strict"}}
EXAMPLE = [{"role": "user", "content": "Hello"}]


class Function(JsonObject):
    name: str = Field(pattern=r"^[\w.:/ -]{1,128}$")
    description: str | None = None
    parameters: Json | None = Field(
        None, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool | None = None


class Tool(JsonObject):
    type: Literal["function"] = "function"
    function: Function
    strict: bool | None = None  # some clients put it beside the function


class PredictedPart(JsonObject):
    type: Literal["text"] = "text"
    text: str


class Prediction(JsonObject):
    type: Literal["content"] = "content"
    content: list[PredictedPart] = Field(fail_fast=True)

    # With PredictedPart in the input type, pydantic 2.10.0 and 2.11.0 cannot write the schema.
    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _text_as_part(cls, content: Any) -> Any:
        return [{"text": content}] if isinstance(content, str) else content


class MediaIo(JsonObject, extra="forbid"):
    video: Json = Field({})
    image: Json = Field({}, max_length=0)

    @property
    def options(self) -> Json:
        """The options for videos. A value of -1, which means no limit in vLLM, is left out."""
        return {key: value for key, value in self.video.items() if value != -1}


class Conversation(Body):
    """The request fields that determine the prompt. prompt/normalise.py validates the messages."""

    unsupported: ClassVar[Unsupported] = Body.unsupported | foreign_fields.PROMPTS

    messages: list[Message] = Field(max_length=MAX_MESSAGES, examples=[EXAMPLE])
    tools: list[Tool] = Field([], max_length=1024, fail_fast=True)
    chat_template_kwargs: Json = Field({})
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = Field(
        None, validation_alias=AliasChoices("enable_thinking", "think")
    )
    preserve_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    mm_processor_kwargs: Json = Field({})
    media_io_kwargs: MediaIo = MediaIo()

    @property
    def template_variables(self) -> Json:
        effort = self.reasoning_effort
        implied = (
            {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        )
        if self.enable_thinking is not None:
            implied["enable_thinking"] = self.enable_thinking
        if self.preserve_thinking is not None:
            implied["preserve_thinking"] = self.preserve_thinking
        return implied | self.chat_template_kwargs

    def chat(self, **more: Any) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("conflicts with add_generation_prompt", "continue_final_message")
        return Chat(
            self.messages,
            [tool.model_dump(exclude_none=True, exclude=NOT_IN_PROMPT) for tool in self.tools]
            or None,
            self.template_variables,
            self.add_generation_prompt is not False and not self.continue_final_message,
            self.continue_final_message,
            media_options(self.media_io_kwargs.options | self.mm_processor_kwargs),
            **more,
        )


class ChatRequest(Conversation, GenerationRequest):
    unsupported: ClassVar[Unsupported] = (
        Conversation.unsupported | GenerationRequest.unsupported | foreign_fields.CHAT
    )

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    prediction: Prediction | None = None

    @field_validator("tool_choice", mode="before", json_schema_input_type=ToolMode | Json)
    @classmethod
    def _known_choice(cls, choice: Any) -> Any:
        if not isinstance(choice, dict) and choice not in get_args(ToolMode):
            raise ValueError("must be none, auto, required, or an object that names a function")
        return choice

    def job(
        self, pipeline: Pipeline, budget: RequestBudget, format_param: str, **param_names: Any
    ) -> Awaitable[GenerationJob]:
        """Prepares the request for generation.

        `format_param` and `param_names` are the field names to use in errors, for a route that
        names them differently.
        """
        chat = self.chat(cache_salt=self.cache_salt, **param_names)
        sampling, tools = self._sampling(pipeline.defaults.values), self._tool_use()
        return pipeline.chat_job(
            chat,
            sampling,
            budget,
            tools,
            self.format_param(format_param),
            self.truncation,
            pipeline.adapter_for(self.model),
            "".join(part.text for part in self.prediction.content) if self.prediction else "",
        )

    def _sampling(self, defaults: Json) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs to be true", "top_logprobs")
        limit = REASONING_TOKENS_BY_EFFORT.get(self.reasoning_effort or "")
        # Some templates start a reasoning block even if enable_thinking is false. A reasoning
        # budget of 0 ends that block at once.
        limit = 0 if self.template_variables.get("enable_thinking") is False else limit
        given = self.thinking_token_budget
        return self.sampling_with(
            defaults,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            thinking_token_budget=limit if given in (None, -1) else given,
        )

    def _tool_use(self) -> ToolUse | None:
        schemas = {tool.function.name: tool.function.parameters for tool in self.tools}
        strict = frozenset(t.function.name for t in self.tools if t.function.strict or t.strict)
        choice = self.tool_choice
        if not schemas and choice in ("none", "auto"):
            return None
        if not schemas:
            raise RequestError("needs tools", "tool_choice")
        if isinstance(choice, str):
            return ToolUse(schemas, choice, self.parallel_tool_calls, strict)
        function = choice.get("function", choice)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name not in schemas:
            raise RequestError("must name one of the tools", "tool_choice")
        return ToolUse({name: schemas[name]}, "required", parallel=False, strict=strict)


# Every field name that the chat route knows. Routes that translate into it pass these on.
CHAT_FIELDS = {*ChatRequest.model_fields, *ChatRequest.unsupported, *foreign_fields.SYNONYMS}
