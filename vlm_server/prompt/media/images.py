"""Reads an image as a browser shows it: its size from the header, its pixels only when wanted."""

import contextlib
import io
import warnings

import pi_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from PIL.Image import Transpose

from vlm_server.prompt.media.colours import on_screen
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.repairs import mended

# Named, because Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
MAX_PIXELS = 256_000_000
MAX_SIDE = 65_535
MAX_PROFILE_BYTES = 8 << 20
DECODED_PIXELS = 16_000_000  # a JPEG with four times as many is scaled down while it is decoded
TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
SIDEWAYS = [TURNS[orientation] for orientation in (5, 6, 7, 8)]

pi_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit is below a 200-megapixel phone's
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PROFILE_BYTES)
# Pillow warns of a file's size and its damaged metadata, which are not the operator's concern.
for category in Image.DecompressionBombWarning, UserWarning:
    warnings.filterwarnings("ignore", category=category, module=r"PIL\.")


class Picture:
    def __init__(self, source: bytes | Image.Image) -> None:
        self._source = mended(source) if isinstance(source, bytes) else source
        image = self._open()
        width, height = image.size
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise _too_large()
        if not width * height:
            raise MediaError("the image has no pixels")
        self._turn = _turn(image)
        self.size = (height, width) if self._turn in SIDEWAYS else (width, height)
        self.decode_bytes = 8 * width * height

    def pixels(self) -> Image.Image:
        """Upright sRGB, with white behind any transparency. It may be smaller than `size`."""
        image = self._open()
        if image is not self._source:
            if (shrink := (image.width * image.height / DECODED_PIXELS) ** 0.5) >= 2:
                image.draft(None, (int(image.width / shrink) + 1, int(image.height / shrink) + 1))
            if image.info.get("default_image"):  # an animated PNG's stand-in for old viewers
                image.seek(1)
        image.load()
        image = on_screen(image)
        return image if self._turn is None else image.transpose(self._turn)

    def _open(self) -> Image.Image:
        if isinstance(self._source, Image.Image):
            return self._source
        try:
            return Image.open(io.BytesIO(self._source), formats=FORMATS)
        except UnidentifiedImageError:
            cause = f"the data is not an image in any of: {', '.join(FORMATS)}; or it is damaged"
            raise MediaError(cause) from None
        except Image.DecompressionBombError:
            raise _too_large() from None


def _too_large() -> MediaError:
    return MediaError(f"the image has more than {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side")


def _turn(image: Image.Image) -> Transpose | None:
    """From the header's EXIF alone: Pillow's `getexif` would decode a whole PNG to look for more.

    A TIFF has none there, and Pillow turns it by itself.
    """
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # browsers pass over damaged metadata
        exif.load(image.info.get("exif", b""))
        return TURNS.get(exif[ExifTags.Base.Orientation])
    return None
