"""Reads one tool call in Qwen's format: a JSON object between two tags."""

import json
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
HEADER = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*\{')
# What was streamed as a call cannot become text again. So a call that no grammar vouches for is
# held back until it has parsed, or has grown this long.
HELD_CHARACTERS = 256


class Delta(NamedTuple):
    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str
    call: int = 0


class ToolCall:
    def __init__(self, index: int, opening: str, well_formed: bool) -> None:
        self._index, self._opening = index, opening
        self._patience = 0 if well_formed else HELD_CHARACTERS
        self._text = ""
        self._depth = 0
        self._in_string = self._escaped = self._in_arguments = False
        self._name: str | None = None  # known early only if the arguments follow it
        self._arguments = ""  # those that are in no delta yet
        self._held: list[Delta] = []

    @property
    def as_text(self) -> str:
        return self._opening + self._text

    def add(self, character: str) -> bool:
        """Whether that completed the closing tag."""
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

    def news(self) -> list[Delta]:
        return self._release() if self._committed else self._hold()

    def end(self) -> list[Delta] | None:
        """The rest of the call, or None if it is only text."""
        if self._committed:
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
    def _committed(self) -> bool:
        return self._name is not None and len(self._text) > self._patience

    def _hold(self) -> list[Delta]:
        if self._arguments:
            self._held.append(Delta("arguments", self._arguments, self._index))
            self._arguments = ""
        return []

    def _release(self) -> list[Delta]:
        self._hold()
        deltas, self._held = self._held, []
        return deltas


def joined(deltas: Iterable[Delta]) -> list[Delta]:
    """Neighbours of one kind as one."""
    runs = groupby(deltas, lambda delta: (delta.kind, delta.call))
    return [Delta(kind, "".join(delta.text for delta in run), call) for (kind, call), run in runs]
