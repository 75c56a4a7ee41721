"""The common part of the parsers that translate a call's arguments to JSON as they stream."""

import json
import re
from abc import ABC, abstractmethod
from typing import NoReturn

from vlm_server.chat_formats.base import Schemas
from vlm_server.chat_formats.deltas import Delta

NAME = re.compile(r"[\w.:/ -]{0,128}")
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


class TranslatingParser(ABC):
    """Text is a call once its header, which ends after the function's name, has been read.

    The arguments of a call that is cut off or malformed are left as incomplete JSON. Completing
    them would let a client run the function with half of a value.
    """

    before_name: str
    after_name: str  # one character

    def __init__(self, index: int, schemas: Schemas, is_constrained: bool) -> None:
        self._index, self.schemas = index, schemas
        self._header = ""
        self.name: str | None = None
        self._deltas: list[Delta] = []
        self._json: list[str] = []

    @abstractmethod
    def read(self, character: str) -> bool:
        """Reads a character after the header, and returns whether it ended the call."""

    def write(self, text: str) -> None:
        self._json.append(text)

    def write_escaped(self, text: str) -> None:
        """Writes part of a JSON string."""
        self.write(quoted(text)[1:-1])

    def add(self, character: str) -> bool:
        if self.name:
            return self.read(character)
        header = self._header = (self._header + character).lstrip()
        if self.before_name.startswith(header):
            return False
        if not header.startswith(self.before_name):
            return True
        name = header.removeprefix(self.before_name)
        if character != self.after_name:
            return not NAME.fullmatch(name)
        self.name = name[:-1]
        self._deltas.append(Delta("name", self.name, self._index))
        return not self.name

    def take_deltas(self) -> list[Delta]:
        if not self.name:
            return []
        deltas, arguments = self._deltas, "".join(self._json)
        self._deltas, self._json = [], []
        return [*deltas, Delta("arguments", arguments, self._index)] if arguments else deltas

    def finish(self) -> list[Delta] | None:
        return self.take_deltas() if self.name else None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str) -> str | None:
    """Returns the JSON for a value that is written in JSON or as one of Python's literals.

    The text is passed on, so that a number keeps all its digits.
    """
    text = text.strip()
    try:
        json.loads(text, parse_constant=_refuse, parse_int=len)
    except (ValueError, RecursionError):
        return PYTHON_LITERALS.get(text)
    return text


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
