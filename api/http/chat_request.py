"""The body of POST /v1/chat/completions."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag, field_validator, model_validator

from vlm_server.types.errors import RequestError
from vlm_server.types.sampling import SamplingParams

# Ignoring these would give another answer than was asked for. Each has its harmless values.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "truncate_prompt_tokens": (),
}


class Wire(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_omitted(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        return {name: value for name, value in data.items() if value is not None}


class TextPart(Wire):
    type: Literal["text"]
    text: str


class ImageUrl(Wire):
    url: str


class ImagePart(Wire):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class OtherPart(Wire):
    type: str

    @field_validator("type")
    @classmethod
    def _refuse(cls, kind: str) -> str:
        raise ValueError(f"{kind[:40]!a} is not supported; a part is 'text' or 'image_url'")


def _kind_of_part(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return f"<{kind}>" if kind in ("text", "image_url") else "<other>"


Part = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[ImagePart, Tag("<image_url>")]
    | Annotated[OtherPart, Tag("<other>")],
    Discriminator(_kind_of_part),
]
Content = Annotated[
    Annotated[str, Tag("<string>")] | Annotated[list[Part], Tag("<parts>"), Field(fail_fast=True)],
    Discriminator(lambda content: "<parts>" if isinstance(content, list) else "<string>"),
]


class ChatMessage(Wire, extra="allow"):
    """Other fields, such as `tool_calls`, go to the template as they are."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""

    @model_validator(mode="after")
    def _has_content(self) -> "ChatMessage":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChatRequest(Wire, extra="allow"):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
                raise RequestError("is not supported by this server", name)

    def sampling(self, defaults: dict[str, Any]) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs to be true", "top_logprobs")
        names = {field.name for field in fields(SamplingParams)}
        given = self.model_dump(include=names, exclude_none=True)
        given["max_tokens"] = self.max_completion_tokens or self.max_tokens
        given["logprobs"] = self.top_logprobs if self.logprobs else None
        return SamplingParams(**defaults | given)
