"""A chat, and the attachments in its messages."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from PIL.Image import Image
from pydantic import ValidationError

from vlm_server.settings.keys import first_validation_error
from vlm_server.settings.media import ProcessorOptions
from vlm_server.types.errors import RequestError

Message = dict[str, Any]
Kind = Literal["image", "video", "file"]
Source = str | bytes | Image  # a URL, a file's bytes, or an image in memory
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # in rising order

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    media_options: ProcessorOptions = field(default_factory=ProcessorOptions)
    cache_salt: str | None = None
    param: str = "messages"  # the messages' field name, for errors
    message_params: list[str] | None = None  # each message's field name, if not `param[index]`
    must_fit: bool = False  # true unless the prompt will be truncated or only counted
    add_special_tokens: bool = False  # whether the tokenizer adds its own to the template's

    def message_param(self, index: int) -> str:
        """Returns a message's field name, for errors."""
        return self.message_params[index] if self.message_params else f"{self.param}[{index}]"


class Attachment(NamedTuple):
    param: str  # its field name in the request, for errors
    kind: Kind
    source: Source | tuple[Source, ...]  # a tuple holds a video's frames
    low_detail: bool = False
    options: ProcessorOptions | None = None  # the part's options, which override the request's


Part = dict[str, str] | Attachment


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def parts_of(message: Message) -> list[Any]:
    """Returns a normalised message's content as a list of parts, even if it is a string."""
    content = message["content"]
    return [text_part(content)] if isinstance(content, str) else content


def attachments(messages: list[Message]) -> list[Attachment]:
    return [part for each in messages for part in parts_of(each) if isinstance(part, Attachment)]


def text_length(messages: list[Message]) -> int:
    parts = (part for message in messages for part in parts_of(message))
    return sum(len(part["text"]) for part in parts if isinstance(part, dict))


def media_options(given: Any, param: str = "mm_processor_kwargs") -> ProcessorOptions:
    try:
        return ProcessorOptions.model_validate(given or {})
    except ValidationError as error:
        raise RequestError(": ".join(filter(None, first_validation_error(error))), param) from None
