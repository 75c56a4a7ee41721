"""Converts a path, URL, file or Pillow image into a content part of a chat message."""

import base64
import io
import os
import re
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from PIL.Image import Image

Json = dict[str, Any]
Medium = str | os.PathLike[str] | bytes | IO[bytes] | Image | Json

MAX_BYTES = 190 << 20  # in base64 this reaches the server's limit for a request body
MAX_DPI = 100_000  # a higher resolution is dropped, because PNG cannot store all that TIFF can
URL = re.compile(r"https?://|file://|data:[^,]*,", re.IGNORECASE)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
# Patterns for a file's first bytes. HEIC and AVIF share MP4's container, so they come first.
MEDIA_TYPES = {
    "image/jpeg": rb"\xff\xd8",
    "image/png": rb"\x89PNG",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "image/avif": rb"....ftypavi[fs]",
    "image/heic": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f[12])",
    "video/mp4": rb"....(ftyp|moov|mdat|wide|free)",
    "video/webm": rb"\x1a\x45\xdf\xa3",
    "video/x-msvideo": rb"RIFF....AVI ",
    "application/pdf": rb"%PDF",
}


def part(medium: Medium, detail: str | None = None) -> Json:
    """Returns a video_url part for a video, and an image_url part for an image or a PDF."""
    if isinstance(medium, dict):
        return medium
    url = medium if isinstance(medium, str) and URL.match(medium) else _data_url(_bytes(medium))
    if _is_video(url):
        return {"type": "video_url", "video_url": {"url": url}}
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def _is_video(url: str) -> bool:
    if url.startswith("data:"):
        return url.startswith("data:video/")
    return urlsplit(url).path.lower().endswith(VIDEO_SUFFIXES)


def _bytes(medium: object) -> bytes:
    if isinstance(medium, str | os.PathLike):
        with Path(medium).expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    if isinstance(medium, Image):
        return _encode_losslessly(medium)
    data = medium.read(MAX_BYTES + 1) if hasattr(medium, "read") else medium
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            "a medium is a path, a URL, bytes, a binary file or a Pillow image, each as an "
            f"argument of its own, not {type(data).__name__}"
        )
    return bytes(data)


def _encode_losslessly(image: Image) -> bytes:
    """Encodes an image losslessly, keeping its orientation, colour profile and resolution."""
    file = io.BytesIO()
    kind = "PNG" if image.mode in PNG_MODES else "TIFF"
    # Load before reading the EXIF data: loading rotates a TIFF or HEIC image upright and removes
    # its orientation tag.
    image.load()
    # Keep the resolution only if the pixels are not square, as in a fax. An image without a
    # `format` is a copy that may have been resized already, so its resolution is dropped.
    options = {"dpi": image.info["dpi"]} if image.format and _has_unequal_dpi(image) else {}
    image.save(file, kind, exif=image.info.get("exif") or b"", compress_level=1, **options)
    return file.getvalue()


def _has_unequal_dpi(image: Image) -> bool:
    across, down = image.info.get("dpi", (0, 0))
    return bool(across != down and 1 <= across < MAX_DPI and 1 <= down < MAX_DPI)


def _data_url(data: bytes) -> str:
    if not data:
        raise ValueError("the file is empty, or has been read to its end")
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES >> 20} MiB")
    known = (name for name, start in MEDIA_TYPES.items() if re.match(start, data, re.DOTALL))
    return (
        f"data:{next(known, 'application/octet-stream')};base64,{base64.b64encode(data).decode()}"
    )
