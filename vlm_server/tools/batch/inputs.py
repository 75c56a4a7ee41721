"""Reads a batch's items from a JSONL file in OpenAI's format, or from a folder."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from vlm_server.types.errors import StartError

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
ROUTES = (CHAT, "/v1/completions", "/v1/responses")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".pdf", ".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"),
}


class ItemError(NamedTuple):
    """The `error` object of a result record."""

    code: str
    message: str


@dataclass(frozen=True)
class Item:
    """One request of a batch."""

    custom_id: str
    size: int = 0  # in bytes
    route: str = CHAT
    body: Json = field(default_factory=dict)  # for a file: the prompt, and the client's options
    file: Path | None = None
    fault: ItemError | None = None  # an item with an error is recorded without being sent

    @cached_property
    def digest(self) -> str:
        """A hash of the request that ignores JSON formatting.

        Results files store it to detect changed requests, so its definition must not change.
        """
        asked = [self.custom_id, self.route, self.body, _file_digest(self.file)]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:32]


class InputWatcher:
    """Detects that an input file or folder has changed since this object was made."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_folder = path, path.is_dir()
        self._before = self._state()

    def check(self) -> None:
        if self._state() != self._before:
            raise StartError(
                f"{self._path} changed during the run, so some of it may be unanswered: "
                "the same command goes on with what it holds now"
            )

    def checked(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yields the items, and raises if the JSONL file changes while it is being read."""
        for item in items:
            if not self._is_folder:
                self.check()
            yield item

    def _state(self) -> list[tuple[Path, int, int]] | None:
        """Returns each file's size and modification time, or None if the input is gone."""
        try:
            files = [self._path]
            if self._is_folder:
                files = [item.file for item in read_folder(self._path, {})[0] if item.file]
            return [(file, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
        except (OSError, StartError):
            return None


def read_lines(path: Path) -> Iterator[Item]:
    """Yields one item for each line that is not blank."""
    lines_by_id: dict[str, int] = {}
    # With surrogateescape, a byte that is not UTF-8 fails its own line and no other.
    with path.open(encoding="utf-8", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            # Any line may start with a byte-order mark, because concatenated files keep theirs.
            if text := line.lstrip("\N{BYTE ORDER MARK}").strip():
                yield _item(text, number, lines_by_id)


def read_folder(folder: Path, asked: Json) -> tuple[list[Item], list[Path]]:
    """Returns an item for each image, PDF and video at any depth, and the skipped paths."""
    items, others = [], []
    for parent, folders, names in os.walk(folder, onerror=_refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        others += [path for name in folders if (path := Path(parent, name)).is_symlink()]
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() not in SUFFIXES:
                others.append(path)
                continue
            name = os.fsencode(path.relative_to(folder)).decode(errors="backslashreplace")
            if path.is_file():
                items.append(Item(name, path.stat().st_size, body=asked, file=path))
            else:
                fault = ItemError("invalid_file", "it is a broken link, or not a regular file")
                items.append(Item(name, fault=fault))
    return items, others


def _item(text: str, number: int, lines_by_id: dict[str, int]) -> Item:
    custom_id = f"<line {number}>"  # replaced below if the line has a valid custom_id

    def refused(code: str, message: str) -> Item:
        return Item(
            custom_id, body={"line": text}, fault=ItemError(code, f"line {number}: {message}")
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
    if (route := fields.get("url") or CHAT) not in ROUTES:
        return refused("invalid_url", f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body := fields.get("body"), dict):
        return refused("invalid_request", "it needs a body, which is an object")
    whole = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    return Item(custom_id, len(text), route, whole)


def _file_digest(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # sending it will fail too, and give the cause
        return None


def _refuse(error: OSError) -> None:
    raise StartError(f"cannot list {error.filename}: {error.strerror}")
