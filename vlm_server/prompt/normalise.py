"""Converts messages from the common API dialects to the form that chat templates expect."""

import contextlib
from typing import Any

from PIL.Image import Image
from pydantic_core import from_json

from vlm_server.prompt.messages import ROLES, Attachment, Chat, Message, Part, text_part
from vlm_server.prompt.parts import KINDS, is_blank, read_part
from vlm_server.prompt.unknown import UnknownNames
from vlm_server.types.errors import RequestError

# Other APIs obey these keys of a message, so ignoring one would change the answer.
REFUSED_KEYS = {
    **dict.fromkeys(
        (
            *KINDS,
            "image_urls",
            "videos",
            "files",
            "documents",
            "attachments",
            "experimental_attachments",
        ),
        "send media as parts of content",
    ),
    **dict.fromkeys(("audio", "audios"), "the server takes no audio"),
    **dict.fromkeys(("prefix", "partial"), "use continue_final_message"),
    **dict.fromkeys(("parts", "text"), "use content"),
    **dict.fromkeys(("min_pixels", "max_pixels", "fps"), "put it on a part"),
    "tools": "give them in the request itself",
}
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
KNOWN_KEYS = frozenset(
    {"role", "content", "name", "images", "refusal", "annotations", "type", "id", "status"}
    | {"tool_calls", "tool_call_id", "function_call", *REASONING_KEYS}
)


def normalised(chat: Chat, unknown: UnknownNames) -> list[Message]:
    """Returns messages whose content is a string, or a list of text parts and attachments."""
    if not isinstance(chat.messages, list) or not chat.messages:
        raise RequestError("must be a list of at least 1 message", chat.param)
    return [
        _message(given, chat.message_param(n), unknown) for n, given in enumerate(chat.messages)
    ]


def _message(given: Any, param: str, unknown: UnknownNames) -> Message:
    if not isinstance(given, dict):
        raise RequestError("must be an object", param)
    message = {key: value for key, value in given.items() if value is not None}
    if (role := message.get("role")) not in ROLES:
        raise RequestError(f"must be one of {', '.join(map(repr, ROLES))}", f"{param}.role")
    for key in message.keys() & REFUSED_KEYS.keys():
        if (value := message.pop(key)) is not False and not is_blank(value):
            raise RequestError(f"is not supported; {REFUSED_KEYS[key]}", f"{param}.{key}")
    if role != "assistant" and not message.keys() & {"content", "images"}:
        raise RequestError(f"a {role} message needs content", param)
    unknown.note(message.keys() - KNOWN_KEYS, "a message")
    content = _content(message.get("content", ""), f"{param}.content", unknown)
    images = _ollama_images(message.pop("images", []), f"{param}.images")
    refusal = read_part(message.pop("refusal", ""), f"{param}.refusal", unknown)
    if images or refusal != [text_part("")]:
        parts = [text_part(content)] if isinstance(content, str) else content
        content = [part for part in (*images, *parts, *refusal) if part != text_part("")]
    if key := next((key for key in REASONING_KEYS if key in message), None):
        message["reasoning_content"] = message[key]
    calls = _tool_calls(message.pop("tool_calls", []), f"{param}.tool_calls")
    if not is_blank(function := message.pop("function_call", None)):
        call = _tool_call({"type": "function", "function": function}, f"{param}.function_call")
        names = [each["function"]["name"] for each in calls]
        calls += [] if function["name"] in names else [call]  # some clients send it in both forms
    # Llama's template reads even an empty `tool_calls` as a call
    if calls:
        message["tool_calls"] = calls
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _content(given: Any, param: str, unknown: UnknownNames) -> str | list[Part]:
    if isinstance(given, str):
        return given
    if not isinstance(given, list | dict):
        raise RequestError("must be a string or a list of parts", param)
    parts = enumerate(given if isinstance(given, list) else [given])
    return [piece for n, part in parts for piece in read_part(part, f"{param}[{n}]", unknown)] or ""


def _ollama_images(given: Any, param: str) -> list[Part]:
    if not isinstance(given, list) or not all(isinstance(x, str | bytes | Image) for x in given):
        raise RequestError("must be a list of URLs or base64 strings", param)
    return [Attachment(f"{param}[{n}]", "image", source) for n, source in enumerate(given)]


def _tool_calls(calls: Any, param: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list):
        raise RequestError("must be a list", param)
    return [_tool_call(call, f"{param}[{number}]") for number, call in enumerate(calls)]


def _tool_call(call: Any, param: str) -> dict[str, Any]:
    """Validates a tool call, and parses its arguments, which templates expect as an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError("needs a function with a name", param)
    arguments: Any = next(filter(None, map(function.get, ARGUMENT_KEYS)), {})
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, TypeError):  # invalid JSON stays a string
            arguments = from_json(arguments)  # this parser limits nesting
    return {**call, "function": function | {"arguments": {} if arguments is None else arguments}}
