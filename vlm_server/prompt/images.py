"""Reads an image part: its size from the header first, its pixels only when they are wanted."""

import base64
import contextlib
import io
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vlm_server.types.errors import RequestError

# Named, because Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 80_000_000
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations


class Picture:
    def __init__(self, url: str, param: str) -> None:
        self.param = param
        with self._refusing():
            self._data = _payload(url)
            with self._open() as image:
                width, height = image.size
                if width * height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                # Pillow turns a TIFF by itself.
                orientation = image.format != "TIFF" and image.getexif().get(
                    ExifTags.Base.Orientation
                )
        self.size = (height, width) if orientation in QUARTER_TURNS else (width, height)

    def pixels(self) -> Image.Image:
        """Upright RGB, with white behind any transparency."""
        with self._refusing(), self._open() as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow's own conversion clips instead of scaling
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image if image.mode == "RGB" else image.convert("RGB")

    def _open(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=FORMATS)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UnidentifiedImageError:
            cause = f"the data is not an image in one of these formats: {', '.join(FORMATS)}"
            raise RequestError(cause, self.param) from None
        except Image.DecompressionBombError:
            raise RequestError(
                f"the image has more than {MAX_PIXELS:,} pixels", self.param
            ) from None
        except Exception as error:  # a damaged file can make a decoder raise nearly anything
            raise RequestError(f"the image cannot be read: {error}", self.param) from error


def _payload(url: str) -> bytes:
    header, comma, data = url.strip().partition(",")
    if not header.lower().startswith("data:") or not comma:
        raise ValueError("the URL must have the form data:image/...;base64,DATA")
    raw = unquote_to_bytes(data)
    if not header.lower().rstrip().endswith(";base64"):
        return raw
    return base64.urlsafe_b64decode(raw + b"==")  # takes either alphabet, padded or not
