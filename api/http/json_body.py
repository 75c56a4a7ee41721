"""Parses a request's JSON body without holding up the event loop."""

import asyncio
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic_core import from_json

from vlm_server.types.errors import RequestError

BOM = "\N{BYTE ORDER MARK}".encode()  # Windows editors put it at the start of a file
# A body of this size or more is parsed on a thread. Parsing holds the GIL for about 1 ms per MB.
LARGE_BYTES = 4 << 20
LONG_STRING_BYTES = 1 << 15
PIECE_BYTES = 1 << 18
# A string can be split after a run of 12 of these characters, because no escape sequence or
# multi-byte character then spans the split.
PLAIN_RUN = re.compile(rb"[A-Za-z0-9+/ %]{12}")


class BodyParser:
    """Parses small bodies on the event loop, and large ones on a thread that all routes share."""

    def __init__(self) -> None:
        # The parser holds the GIL, so more threads would be no faster and would starve the event
        # loop.
        self._thread = ThreadPoolExecutor(1, "large-bodies")

    async def parse(self, data: bytearray) -> dict[str, Any]:
        if len(data) < LARGE_BYTES:
            return parsed(data)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, parsed_in_pieces, data)


def parsed(data: bytes | bytearray) -> dict[str, Any]:
    """Parses a JSON object in UTF-8, with or without a byte order mark."""
    try:
        fields = _value(data[len(BOM) :] if data.startswith(BOM) else data)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


def parsed_in_pieces(data: bytearray) -> dict[str, Any]:
    """Parses long strings, such as data URLs, apart from the rest and a piece at a time."""
    prefix, skeleton, copied = secrets.token_hex(12), bytearray(), 0
    strings: dict[str, str] = {}
    try:
        for start, end in _long_strings(data):
            strings[name := f"{prefix}{start}"] = _string(data, start, end)
            skeleton += data[copied:start] + name.encode()
            copied = end
    except ValueError as error:
        cause = f"in the string at byte {start:,}: {error}"
        raise RequestError(f"the body is not valid JSON in UTF-8: {cause}") from None
    fields: dict[str, Any] = _restored(parsed(skeleton + memoryview(data)[copied:]), strings)
    return fields


def _value(text: bytes | bytearray) -> Any:
    """Parses with pydantic's parser, which limits nesting and refuses NaN and lone surrogates."""
    return from_json(text, allow_inf_nan=False, cache_strings=False)


def _long_strings(data: bytearray) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each long JSON string, without parsing the body.

    In valid JSON a letter, digit or slash never follows a closing quote, so a quote before one
    opens a string.
    """
    searched = 0
    while (end := data.find(b'"', searched + LONG_STRING_BYTES)) >= 0:
        start = data.rfind(b'"', 0, end) + 1
        is_escaped = b"\\" in (data[start - 2 : start - 1], data[end - 1 : end])
        opens = start > 1 and (data[start : start + 1].isalnum() or data[start] == ord("/"))
        if end - start >= LONG_STRING_BYTES and opens and not is_escaped:
            yield start, end
        searched = end


def _string(data: bytearray, start: int, end: int) -> str:
    text = ""
    for piece in _pieces(data, start, end):
        # `+=` in a loop lets CPython grow the string in place. str.join would hold the GIL while it
        # copied the whole string.
        text += _value(b'"' + piece + b'"')
    return text


def _pieces(data: bytearray, start: int, end: int) -> Iterator[bytearray]:
    while start < end:
        plain = PLAIN_RUN.search(data, start + PIECE_BYTES, min(end, start + 2 * PIECE_BYTES))
        stop = plain.end() if plain else end
        yield data[start:stop]
        start = stop


def _restored(value: Any, strings: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {strings.get(key, key): _restored(item, strings) for key, item in value.items()}
    if isinstance(value, list):
        return [_restored(item, strings) for item in value]
    return strings.get(value, value) if isinstance(value, str) else value
