"""The format of Qwen2.5 and Qwen3: <think> tags, and a JSON object within <tool_call> tags."""

import json
import re
from typing import Any

from vlm_server.chat_formats.base import ChatFormat, ReasoningTags, Schemas, ToolCallSyntax
from vlm_server.chat_formats.deltas import Delta
from vlm_server.chat_formats.lark import LarkBuilder, json_value, literal

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
HEADER = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*\{')
# Text that was streamed as a call cannot become content again. So a call that no grammar
# constrains is held back until it has parsed, or has grown this long.
HELD_CHARACTERS = 256


class JsonCallParser:
    """Parses `{"name": ..., "arguments": {...}}`, and streams the arguments as they are written."""

    def __init__(self, index: int, schemas: Schemas, is_constrained: bool) -> None:
        self._index = index
        self._max_held = 0 if is_constrained else HELD_CHARACTERS
        self._text = ""
        self._depth = 0
        self._in_string = self._escaped = self._in_arguments = False
        self._name: str | None = None  # set before the end only if the name precedes the arguments
        self._arguments = ""  # the characters of the arguments that are in no delta yet
        self._held: list[Delta] = []

    def add(self, character: str) -> bool:
        self._text += character
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        else:
            self._depth += (character in "{[") - (character in "}]")
            may_open = character == "{" and self._depth == 2 and not self._name
            if may_open and (header := HEADER.fullmatch(self._text)):
                self._name, self._in_arguments = header[1], True
                self._held.append(Delta("name", header[1], self._index))
            self._in_arguments &= character != "<"
        if self._in_arguments:
            self._arguments += character
            self._in_arguments = self._depth > 1
        return not self._in_string and self._text.endswith(CALL_CLOSE)

    def take_deltas(self) -> list[Delta]:
        self._hold_arguments()
        return self._release() if self._is_streaming else []

    def finish(self) -> list[Delta] | None:
        if self._is_streaming:
            return self._release()
        try:
            call, length = json.JSONDecoder().raw_decode(body := self._text.lstrip())
            name, arguments = call["name"], call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        is_call = isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)
        if not is_call or not CALL_CLOSE.startswith(body[length:].strip()):
            return None
        if self._name:
            return self._release()
        return [
            Delta("name", name, self._index),
            Delta("arguments", json.dumps(arguments), self._index),
        ]

    @property
    def _is_streaming(self) -> bool:
        return self._name is not None and len(self._text) > self._max_held

    def _hold_arguments(self) -> None:
        if self._arguments:
            self._held.append(Delta("arguments", self._arguments, self._index))
            self._arguments = ""

    def _release(self) -> list[Delta]:
        self._hold_arguments()
        deltas, self._held = self._held, []
        return deltas


def json_call_grammar(lark: LarkBuilder, name: str, schema: dict[str, Any], strict: bool) -> str:
    header = literal(f'{{"name": "{name}", "arguments": ')
    arguments = lark.rule(json_value(schema, lenient=not strict))
    return f"{header} {arguments} {literal('}')}"


FORMAT = ChatFormat(
    "Qwen",
    ReasoningTags("<think>", "</think>", gap="\n\n"),
    ToolCallSyntax(
        CALL_OPEN, CALL_CLOSE, JsonCallParser, json_call_grammar, padding="\n", separator="\n"
    ),
)
