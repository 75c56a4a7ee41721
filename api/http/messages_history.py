"""Translates the system prompt and the messages of Anthropic's API into a chat's messages."""

import base64
import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vlm_server.api.http.protocol import Json
from vlm_server.prompt.messages import Message, text_part
from vlm_server.types.errors import RequestError

# Claude Code begins its system prompt with a block for Anthropic's billing. The block changes with
# each request, so it would defeat the prefix cache.
BILLING_BLOCK = "x-anthropic-billing-header:"
# A thinking block whose text is omitted holds that text in its signature, after this mark.
SIGNATURE_MARK = "vlm-server.1."
JSON_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}
CHAT_PARAM = re.compile(r"messages\[\d+\](\.content\[\d+\])?")


def signature_of(hidden_text: str) -> str:
    return SIGNATURE_MARK + base64.b64encode(hidden_text.encode()).decode()


class Located(NamedTuple):
    """A JSON object, and the name of the request field that it comes from."""

    fields: Json
    param: str

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """Returns a field of this type. Without a default, the field is required."""
        value = default if self.fields.get(key) is None else self.fields[key]
        if not isinstance(value, kind):
            raise RequestError(f"must be {JSON_NAMES[kind]}", f"{self.param}.{key}")
        return value

    def child(self, key: str) -> "Located":
        return Located(self.get(key, dict, {}), f"{self.param}.{key}")

    def blocks(self) -> list["Located"]:
        return _blocks(self.fields.get("content"), f"{self.param}.content")

    def text(self, text: str) -> "Located":
        return Located(text_part(text), self.param)

    @property
    def type(self) -> str:
        return str(self.get("type", str))


class History:
    """The chat's messages. If `is_prefilled`, the model is to continue the last of them."""

    def __init__(self, system: Any, messages: list[Any]) -> None:
        self.messages: list[Message] = []
        self._params: dict[str, str] = {}  # the request's names for the chat's messages and parts
        self._call_order: dict[str, int] = {}
        self._add_system(_blocks(system, "system"), "system")
        for message in _objects(messages, "messages"):
            role = message.fields.get("role")
            if role == "system":
                self._add_system(message.blocks(), message.param)
            elif role == "user":
                self._add_user(message)
            elif role == "assistant":
                self._add_assistant(message)
            else:
                raise RequestError("must be user, assistant or system", f"{message.param}.role")
        if self.messages[-1:] == [{"role": "assistant", "content": []}]:
            self.messages.pop()
        self.is_prefilled = bool(self.messages) and self.messages[-1]["role"] == "assistant"
        if self.is_prefilled and "tool_calls" in self.messages[-1]:
            cause = "has a tool_use block, so a user message with its tool_result must follow"
            raise RequestError(cause, self.request_param(f"messages[{len(self.messages) - 1}]"))

    def request_param(self, chat_param: str) -> str:
        """Returns the request's name for a field of the chat."""
        match = CHAT_PARAM.match(chat_param)
        return self._params.get(match[0], "messages") if match else chat_param

    def _add(self, role: str, parts: list[Located], param: str, **more: Any) -> None:
        name = f"messages[{len(self.messages)}]"
        self._params[name] = param
        self._params |= {f"{name}.content[{n}]": part.param for n, part in enumerate(parts)}
        self.messages.append({"role": role, "content": [part.fields for part in parts], **more})

    def _add_system(self, blocks: list[Located], param: str) -> None:
        parts = [
            part
            for part in _parts(blocks)
            if not part.fields.get("text", "").startswith(BILLING_BLOCK)
        ]
        if parts:
            self._add("system", parts, param)

    def _add_user(self, message: Located) -> None:
        if message.fields.get("content") is None:
            raise RequestError("a user message needs content", message.param)
        blocks = message.blocks()
        results = [block for block in blocks if block.type == "tool_result"]
        # Most templates show no ids, so the model pairs calls and results by their order.
        results.sort(key=lambda result: self._call_order.get(result.get("tool_use_id", str), 0))
        for result in results:
            parts = [result.text("Error: ")] if result.get("is_error", bool, False) else []
            parts += _parts(result.blocks())
            self._add("tool", parts, result.param, tool_call_id=result.fields["tool_use_id"])
        others = list(_parts([block for block in blocks if block.type != "tool_result"]))
        if others or not results:
            self._add("user", others, message.param)

    def _add_assistant(self, message: Located) -> None:
        calls: list[Json] = []
        reasoning, others = [], []
        for block in message.blocks():
            if block.type == "thinking":
                reasoning.append(block.get("thinking", str, "") or _hidden_text(block))
            elif block.type == "tool_use":
                call_id = block.get("id", str)
                function = {
                    "name": block.get("name", str),
                    "arguments": block.get("input", dict, {}),
                }
                self._call_order[call_id] = len(calls)
                calls.append({"id": call_id, "type": "function", "function": function})
            elif block.type != "redacted_thinking":  # it is encrypted, with Anthropic's key
                others.append(block)
        more = {"reasoning_content": "\n".join(filter(None, reasoning)), "tool_calls": calls}
        more = {key: value for key, value in more.items() if value}
        self._add("assistant", list(_parts(others)), message.param, **more)


def _objects(items: list[Any], param: str) -> Iterator[Located]:
    for number, item in enumerate(items):
        if not isinstance(item, dict):
            raise RequestError("must be an object", f"{param}[{number}]")
        yield Located(item, f"{param}[{number}]")


def _blocks(content: Any, param: str) -> list[Located]:
    if content is None or isinstance(content, str):
        return [Located(text_part(content or ""), param)]
    if not isinstance(content, list):
        raise RequestError("must be a string or a list of blocks", param)
    return list(_objects(content, param))


def _parts(blocks: list[Located]) -> Iterator[Located]:
    """Yields the chat's parts for blocks of text and media."""
    for block in blocks:
        if block.type == "text":
            if text := block.get("text", str):
                yield block.text(text)
        elif block.type == "image":
            if block.child("transformations").fields.get("oversized_image") == "error":
                cause = "is not supported by this server, which scales a large image down"
                raise RequestError(cause, f"{block.param}.transformations")
            yield _media(block, "image_url")
        elif block.type in ("document", "search_result"):
            yield from _document(block)
        elif block.type == "tool_reference":  # the prompt has every tool's definition already
            yield block.text(block.get("tool_name", str) + "\n")
        else:
            raise RequestError(f"{block.type[:40]!a} is not supported here", f"{block.param}.type")


def _document(block: Located) -> Iterator[Located]:
    if block.child("citations").get("enabled", bool, False):
        raise RequestError("is not supported by this server", f"{block.param}.citations")
    is_search = block.type == "search_result"
    for key in "title", "source" if is_search else "context":
        if heading := block.get(key, str, ""):
            yield block.text(heading + "\n")
    source = block if is_search else block.child("source")
    if is_search or source.type == "content":
        for part in _parts(source.blocks()):
            yield part.text(part.fields["text"] + "\n") if "text" in part.fields else part
    elif source.type == "text":
        yield block.text(source.get("data", str) + "\n")
    else:
        yield _media(block, "file")


def _media(block: Located, kind: str) -> Located:
    source = block.child("source")
    if source.type not in ("base64", "url"):
        cause = f"{source.type[:40]!a} is not supported; use base64 or url"
        raise RequestError(cause, f"{source.param}.type")
    data = source.get("url" if source.type == "url" else "data", str)
    return Located({"type": kind, kind: {"url": data}}, block.param)


def _hidden_text(block: Located) -> str:
    """Returns the text in one of this server's signatures, and nothing for any other."""
    signature = block.get("signature", str, "")
    if signature.startswith(SIGNATURE_MARK):
        with contextlib.suppress(ValueError):
            return base64.b64decode(signature.removeprefix(SIGNATURE_MARK)).decode()
    return ""
