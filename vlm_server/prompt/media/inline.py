"""Decodes data URLs and bare base64.

It works a slice at a time, so it needs no copy of the URL and the event loop can have the GIL.
"""

import base64
import io
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from vlm_server.prompt.media.failures import MediaError

SLICE_CHARACTERS = 1 << 14
MAX_HEADER_CHARACTERS = 1024
TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
BASE64_MARK = "base64,"


def from_data_url(url: str) -> bytes:
    """Decodes a data URL. Its media type is ignored, since the bytes show the format."""
    start, is_base64 = _payload(url)
    end = len(url)
    if not is_base64:
        return _joined(_unquoted(url, start, end))
    if url.startswith("b'", start) and url.endswith("'"):  # a Python client sent repr(bytes)
        start, end = start + 2, end - 1
    return from_base64(url, "the data URL's data is not base64", start, end)


def holds_frames(url: str) -> bool:
    """Whether `url` is a list of frames in vLLM's form: `data:video/jpeg;base64,FRAME,FRAME`."""
    head = url[:MAX_HEADER_CHARACTERS].lstrip().lower()
    return head.startswith(("data:video/jpeg;", "data:video/jpg;", "data:video/png;"))


def frames_of(url: str) -> Iterator[bytes]:
    start, _ = _payload(url)
    while start < len(url):
        end = comma if (comma := url.find(",", start)) >= 0 else len(url)
        yield from_base64(url, "a frame in the data URL is not base64", start, end)
        start = end + 1


def from_base64(text: str, error_message: str, start: int, end: int) -> bytes:
    """Decodes `text[start:end]` as base64, or raises MediaError with the message `error_message`.

    It accepts the URL-safe alphabet, missing padding, line breaks and percent-encoding.
    """
    try:
        return _joined(_decoded(_unquoted(text, start, end)))
    except ValueError:
        raise MediaError(error_message) from None


def _payload(url: str) -> tuple[int, bool]:
    """Gives the index at which the data begins, and whether the data is base64."""
    head = url[:MAX_HEADER_CHARACTERS].lower()
    header, comma, _ = head.partition(",")
    start, is_base64 = len(header) + 1, "base64" in header
    # A browser's recording has a comma in its type: video/webm;codecs=vp8,opus;base64,DATA
    if not is_base64 and "codecs" in header and (mark := head.find(BASE64_MARK)) >= 0:
        start, is_base64 = mark + len(BASE64_MARK), True
    if not comma or start == len(url):
        raise MediaError("the data URL has no data; its form is data:TYPE;base64,DATA")
    return start, is_base64


def _unquoted(text: str, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        stop = min(end, start + SLICE_CHARACTERS)
        if stop < end and (escape := text.rfind("%", stop - 2, stop)) >= 0:
            stop = escape
        yield unquote_to_bytes(text[start:stop].encode(errors="replace"))
        start = stop


def _decoded(slices: Iterable[bytes]) -> Iterator[bytes]:
    rest, has_ended = b"", False
    for piece in slices:
        padded = piece.translate(TO_STANDARD_ALPHABET, b" \t\r\n\f")
        digits = padded.rstrip(b"=")
        if b"=" in digits or (has_ended and digits):
            raise ValueError("data follows the padding")
        has_ended |= len(digits) < len(padded)
        digits = rest + digits
        whole = len(digits) - len(digits) % 4
        yield base64.b64decode(digits[:whole], validate=True)
        rest = digits[whole:]
    yield base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True)


def _joined(slices: Iterable[bytes]) -> bytes:
    """Joins the slices one at a time. `bytes.join` would hold them all beside the result."""
    data = io.BytesIO()
    for piece in slices:
        data.write(piece)
    return data.getvalue()
