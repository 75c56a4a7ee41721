"""Gets the bytes that attachments point to."""

import asyncio
import base64
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from vlm_server.prompt.claim import Claim
from vlm_server.prompt.media.failures import MediaError, refusing
from vlm_server.prompt.messages import Attachment
from vlm_server.settings.settings import Settings

MAX_BYTES = 256 << 20  # for a request's links together, and likewise its local files
SLICE_BYTES = 1 << 20
SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,15}):")
USUAL_ALPHABET = bytes.maketrans(b"-_", b"+/")


async def load(attachments: list[Attachment], settings: Settings, claim: Claim) -> list[Attachment]:
    """The same attachments, each with bytes or an image as its source."""
    folder = settings.allowed_local_media_path
    loaded = await asyncio.to_thread(_load_local, attachments, folder, claim)
    links = {each.source: each.param for each in loaded[::-1] if isinstance(each.source, str)}
    if not links:
        return loaded
    # The import is slow, and many servers never need it.
    module = await asyncio.to_thread(importlib.import_module, f"{__package__}.links")
    download = module.Download(settings.allowed_media_domains, MAX_BYTES, claim)
    fetched = await download.fetch_all(links)
    return [
        each._replace(source=fetched[each.source]) if isinstance(each.source, str) else each
        for each in loaded
    ]


def _load_local(
    attachments: list[Attachment], folder: Path | None, claim: Claim
) -> list[Attachment]:
    """Only links stay strings."""
    loaded, room = [], MAX_BYTES
    for attachment in attachments:
        claim.check_open()
        if isinstance(url := attachment.source, str):
            scheme = match[1].lower() if (match := SCHEME.match(url)) else None
            with refusing(attachment.param):
                if scheme == "file":
                    room -= len(data := _read_file(url.strip(), folder, room))
                    claim.hold(len(data))
                    attachment = attachment._replace(source=data)
                elif scheme in ("http", "https"):
                    attachment = attachment._replace(source=url.strip())
                else:
                    attachment = attachment._replace(source=_inline_bytes(url, scheme))
        loaded.append(attachment)
    return loaded


def _inline_bytes(url: str, scheme: str | None) -> bytes:
    """From a data URL, or from base64 alone. The label is not read: the bytes decide."""
    expected = "a data:, http:, https: or file: URL, or base64"
    if scheme is None:
        return _from_base64(url.encode(errors="replace"), f"it must be {expected}")
    if scheme != "data":
        raise MediaError(f"it must be {expected}")
    header, comma, data = url.partition(",")
    if not comma or not data:
        raise MediaError("the data URL has no data; its form is data:TYPE;base64,DATA")
    raw = unquote_to_bytes(data)
    if "base64" not in header.lower():
        return raw
    if quoted := re.fullmatch(rb"b'(.*)'", raw):  # a Python program formatted bytes
        raw = quoted[1]
    return _from_base64(raw, "the data URL's data is not base64")


def _from_base64(text: bytes, otherwise: str) -> bytes:
    """Either alphabet, padded or not, in lines or not."""
    text = b"".join(some.translate(USUAL_ALPHABET, b" \t\r\n\f") for some in _slices(text))
    text = text.rstrip(b"=")
    try:
        if b"=" in text:
            raise ValueError
        padded = (some + b"=" * (-len(some) % 4) for some in _slices(text))
        return b"".join(base64.b64decode(some, validate=True) for some in padded)
    except ValueError:
        raise MediaError(otherwise) from None


def _slices(text: bytes) -> Iterator[bytes]:
    """Between them, the event loop can have the GIL."""
    return (text[first : first + SLICE_BYTES] for first in range(0, len(text), SLICE_BYTES))


def _read_file(url: str, folder: Path | None, room: int) -> bytes:
    if folder is None:
        raise MediaError("file: links need the server's --allowed-local-media-path")
    parts = urlsplit(url, allow_fragments=False)
    path = Path(unquote(parts.path)).resolve()
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(folder.resolve()):
        raise MediaError("the file is outside --allowed-local-media-path")
    if not path.is_file():
        raise MediaError("there is no such file")
    if path.stat().st_size > room:
        raise MediaError(f"the request's files hold more than {MAX_BYTES:,} bytes")
    return path.read_bytes()
