"""Takes messages in every usual spelling to the one that chat templates expect."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from PIL.Image import Image
from pydantic_core import from_json

from vlm_server.prompt.claim import Claim
from vlm_server.settings.media import ProcessorOptions
from vlm_server.types.errors import RequestError

Message = dict[str, Any]
Kind = Literal["image", "video", "file"]
Source = str | bytes | Image  # a URL, what that leads to, or an image in memory

ROLES = ("system", "developer", "user", "assistant", "tool")
DETAILS = (None, "auto", "low", "high", "original")
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
KINDS: dict[str, Kind] = {
    "image_url": "image",
    "input_image": "image",
    "image": "image",
    "image_pil": "image",
    "video_url": "video",
    "video": "video",
    "file": "file",
    "input_file": "file",
    "document": "file",
}
# Where a part, or an object within it, keeps its URL or its data.
SOURCE_KEYS = (*KINDS, "url", "source", "data", "file_data", "file_url")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    media_options: ProcessorOptions = field(default_factory=ProcessorOptions)
    cache_salt: str | None = None
    param: str = "messages"  # what the request calls them
    places: list[str] | None = None  # and each of them, if not by its index
    claim: Claim = field(default_factory=Claim, compare=False)


class Attachment(NamedTuple):
    param: str  # its place in the request
    kind: Kind
    source: Source | tuple[Source, ...]  # a tuple holds a clip's frames
    low_detail: bool = False
    options: ProcessorOptions | None = None  # the part's own, which win over the request's


def normalised(chat: Chat) -> list[Message]:
    """Each content is then a string, or a list of text parts and attachments."""
    if not isinstance(chat.messages, list) or not chat.messages:
        raise RequestError("must be a list of at least 1 message", chat.param)
    places = chat.places or [f"{chat.param}[{n}]" for n in range(len(chat.messages))]
    return list(map(_message, chat.messages, places))


def attachments(messages: list[Message]) -> list[Attachment]:
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for parts in lists for part in parts if isinstance(part, Attachment)]


def _message(given: Any, param: str) -> Message:
    if not isinstance(given, dict):
        raise RequestError("must be an object", param)
    message = {key: value for key, value in given.items() if value is not None}
    if (role := message.get("role")) not in ROLES:
        raise RequestError(f"must be one of {', '.join(map(repr, ROLES))}", f"{param}.role")
    if role != "assistant" and "content" not in message:
        raise RequestError(f"a {role} message needs content", param)
    content = message.get("content", "")
    if isinstance(content, list | dict):
        parts = content if isinstance(content, list) else [content]
        content = [_part(part, f"{param}.content[{n}]") for n, part in enumerate(parts)]
    elif not isinstance(content, str):
        raise RequestError("must be a string or a list of parts", f"{param}.content")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if "tool_calls" in message:
        message["tool_calls"] = _tool_calls(message["tool_calls"], f"{param}.tool_calls")
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _part(part: Any, param: str) -> dict[str, str] | Attachment:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise RequestError("must be an object", param)
    kind = part.get("type") or next((key for key in (*KINDS, "text") if key in part), None)
    if kind in TEXT_TYPES:
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise RequestError("a string is required", f"{param}.text")
        return {"type": "text", "text": text}
    if not isinstance(kind, str) or kind not in KINDS:
        named = f"{kind[:40]!a} is not supported; " if isinstance(kind, str) else ""
        raise RequestError(f"{named}use text, image_url, video_url or file", f"{param}.type")
    return _attachment(part, KINDS[kind], param)


def _attachment(part: dict[str, Any], kind: Kind, param: str) -> Attachment:
    source: Any = part
    detail = None
    while isinstance(source, dict):
        detail = source.get("detail") or detail
        source = next((source[key] for key in SOURCE_KEYS if source.get(key) is not None), None)
    if not isinstance(source, str | bytes | Image):
        raise RequestError("needs a URL or the data itself; ids are not looked up", param)
    if detail not in DETAILS:
        raise RequestError("detail must be auto, low, high or original", param)
    return Attachment(param, kind, source, detail == "low")


def _tool_calls(calls: Any, param: str) -> list[dict[str, Any]]:
    """Templates expect the arguments as an object."""
    if not isinstance(calls, list):
        raise RequestError("must be a list", param)
    result = []
    for number, call in enumerate(calls):
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError("needs a function with a name", f"{param}[{number}]")
        if isinstance(arguments := function.get("arguments") or {}, str):
            with contextlib.suppress(ValueError, TypeError):  # then it is shown as it is
                arguments = from_json(arguments)  # which limits nesting
        result.append(call | {"function": function | {"arguments": arguments}})
    return result
