"""A batch's items, and their reader for a JSONL file in OpenAI's format."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import from_json

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
ROUTES = (CHAT, "/v1/completions", "/v1/responses", EMBEDDINGS, "/v1/score", "/v1/rerank")
ALIASES = {"/score": "/v1/score", "/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank"}  # vLLM's


class ItemError(NamedTuple):
    """The `error` object of a result record."""

    code: str
    message: str

    @classmethod
    def of_file(cls, error: OSError | ValueError) -> Self:
        return cls("invalid_file", getattr(error, "strerror", None) or str(error))


@dataclass(frozen=True)
class MediaFile:
    """An input file. Its pages' items share this object, so that the file is hashed once."""

    path: Path

    @cached_property
    def digest(self) -> str | None:
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:  # sending the file will fail too, and report the cause
            return None


@dataclass(frozen=True)
class Item:
    """One request of a batch."""

    custom_id: str
    size: int = 0  # in bytes
    route: str = CHAT
    # A JSONL line's body. For a file it holds the prompt, the options and any selected pages.
    body: Json = field(default_factory=dict)
    file: MediaFile | None = None
    error: ItemError | None = None  # an item with an error is recorded without being sent
    page: int | None = None  # if set, only this page is sent, and custom_id ends in "#page=N"

    @property
    def file_name(self) -> str:
        return self.custom_id.removesuffix(f"#page={self.page}")

    @cached_property
    def digest(self) -> str:
        """A hash of the request that ignores JSON formatting.

        Results files store it to detect changed requests, so its definition must not change.
        """
        request = [self.custom_id, self.route, self.body, self.file and self.file.digest]
        return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


def read_lines(path: Path) -> Iterator[Item]:
    """Yields one item for each line that is not blank."""
    lines_by_id: dict[str, int] = {}
    # With surrogateescape, a byte that is not UTF-8 fails its own line and no other.
    with path.open(encoding="utf-8", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            # Any line may start with a byte-order mark, because concatenated files keep theirs.
            if text := line.lstrip("\N{BYTE ORDER MARK}").strip():
                yield _item(text, number, lines_by_id)


def _item(text: str, number: int, lines_by_id: dict[str, int]) -> Item:
    custom_id = f"<line {number}>"  # replaced below if the line has a valid custom_id

    def refused(code: str, message: str) -> Item:
        return Item(
            custom_id, body={"line": text}, error=ItemError(code, f"line {number}: {message}")
        )

    try:
        fields = from_json(text.encode(), allow_inf_nan=False)
        json.dumps(fields, allow_nan=False)  # 1e999 is read as infinity, which cannot be sent
    except ValueError as error:
        if isinstance(error, UnicodeError) or "\0" in text:  # UTF-16 is full of NUL bytes
            return refused("invalid_json_line", "it is not UTF-8; save the file as UTF-8")
        return refused("invalid_json_line", f"it is not JSON: {error}".replace("line 1 ", ""))
    if not isinstance(fields, dict):
        return refused("invalid_json_line", "it must be one JSON object")
    if type(given := fields.get("custom_id")) not in (str, int) or given == "":
        return refused("invalid_request", "it needs a custom_id, which is a string")
    if (first := lines_by_id.setdefault(str(given), number)) != number:
        return refused("duplicate_custom_id", f"line {first} has the same custom_id, {given!r}")
    custom_id = str(given)
    if str(fields.get("method") or "POST").upper() != "POST":
        return refused("invalid_request", "method must be POST")
    url = str(fields.get("url") or CHAT)
    if (route := ALIASES.get(url, url)) not in ROUTES:
        return refused("invalid_url", f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body := fields.get("body"), dict):
        return refused("invalid_request", "it needs a body, which is an object")
    body = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    return Item(custom_id, len(text), route, body)
