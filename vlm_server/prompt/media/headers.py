"""Reads an image's size from its header, and estimates the memory that decoding takes."""

import contextlib
import math
import re
from typing import NamedTuple

from PIL import ExifTags, Image
from PIL.ExifTags import Base as Tag
from PIL.Image import Transpose
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from vlm_server.prompt.media import tiff
from vlm_server.prompt.media.colours import STRIP_PIXELS
from vlm_server.prompt.media.formats import HEAD_BYTES, check_size

DECODED_PIXELS = 16_000_000  # an image with 4x this many pixels or more is reduced while decoding
MAX_EXIF_BYTES = 1 << 20
# A larger WebP is decoded in a worker, because Pillow holds the GIL for about 5 ms per megapixel.
MAX_LOCAL_WEBP_PIXELS = 3840 * 2160
MAX_STRETCH = 8  # a larger ratio between horizontal and vertical dpi is ignored as a mistake
FAX_DPI = {(across, down) for across in (200, 203, 204) for down in (98, 100, 391, 392, 400)}
EXIF_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
SIDEWAYS = [EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]


class Header(NamedTuple):
    frame: int
    stored: tuple[int, int]  # width and height, as Pillow gives them
    stretched: tuple[int, int]  # the same with square pixels
    transpose: Transpose | None
    pixel_bytes: int  # bytes per pixel in the image's Pillow mode
    decoder_bytes: int  # the decoder's working memory, not counting the decoded image
    is_jpeg: bool
    holds_gil: bool

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright picture."""
        return self.stretched[::-1] if self.transpose in SIDEWAYS else self.stretched

    def reduction(self, needed_pixels: int) -> tuple[int, int]:
        """Returns two factors that shrink each side of a huge image, keeping `needed_pixels`.

        The JPEG decoder applies the first, and the second is applied after decoding.
        """
        ratio = math.prod(self.stretched) // max(needed_pixels, DECODED_PIXELS)
        factor = max(1, math.isqrt(ratio))
        jpeg_factor = min(8, 1 << (factor.bit_length() - 1)) if self.is_jpeg else 1
        return jpeg_factor, factor // jpeg_factor

    def peak_bytes(self, needed_pixels: int) -> int:
        """Returns the peak memory over loading, converting, and rotating or stretching."""
        jpeg_factor, factor = self.reduction(needed_pixels)
        pixels = math.prod(self.stored) // jpeg_factor**2
        loaded = pixels * self.pixel_bytes
        converted = 4 * math.prod(self.stretched) // (jpeg_factor * factor) ** 2
        strips = 24 * min(pixels, STRIP_PIXELS)
        is_copied = self.transpose is not None or self.stretched != self.stored
        return max(
            loaded + self.decoder_bytes, loaded + converted + strips, 2 * converted * is_copied
        )


def read_header(image: Image.Image, head: bytes = b"", file_bytes: int = 0) -> Header:
    """Describes the current frame. `head` is the start of its file, if it has one."""
    check_size(*image.size)
    check_size(*(stretched := _with_square_pixels(image)))
    pixel_bytes = 1 if image.mode in ("1", "L", "P") else 2 if "I;16" in image.mode else 4
    extra = _decoder_bytes(image, pixel_bytes, head, file_bytes) if head else 0
    return Header(
        image.tell(),
        image.size,
        stretched,
        _exif_transpose(image),
        pixel_bytes,
        math.ceil(extra),
        is_jpeg=bool(head) and isinstance(image, JpegImageFile),
        holds_gil=image.format == "WEBP" and math.prod(image.size) > MAX_LOCAL_WEBP_PIXELS,
    )


def _exif_transpose(image: Image.Image) -> Transpose | None:
    """Reads the orientation from the header's EXIF. Pillow's `getexif` would decode a whole PNG.

    It returns None for a TIFF, which has no EXIF in `info` and which Pillow rotates by itself.
    """
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # browsers ignore damaged metadata
        exif.load(image.info.get("exif", b"")[:MAX_EXIF_BYTES])
        return EXIF_TRANSPOSES.get(exif[ExifTags.Base.Orientation])
    return None


def _with_square_pixels(image: Image.Image) -> tuple[int, int]:
    """Returns the size after stretching an image whose horizontal and vertical dpi differ.

    Formats other than TIFF are stretched only if their dpi is a standard fax resolution.
    """
    width, height = image.size
    with contextlib.suppress(TypeError, ValueError, ArithmeticError):  # damaged metadata
        if isinstance(image, TiffImageFile):
            across, down = tiff.resolution(image)
        else:
            across, down = map(round, image.info.get("dpi", (0, 0)))
            if (across, down) not in FAX_DPI:
                return image.size
        ratio = float(across) / float(down)
        if 1.01 < ratio <= MAX_STRETCH:
            return width, round(height * ratio)
        if 1.01 < 1 / ratio <= MAX_STRETCH:
            return round(width / ratio), height
    return image.size


def _decoder_bytes(image: Image.Image, pixel_bytes: int, head: bytes, file_bytes: int) -> float:
    """Estimates a decoder's working memory from its library's buffers and measured peaks."""
    pixels = image.width * image.height
    if isinstance(image, JpegImageFile):
        return pixels * _coefficient_bytes(image)
    if isinstance(image, TiffImageFile):
        return _tiff_bytes(image, pixel_bytes, file_bytes)
    match image.format:
        case "WEBP":  # two canvases, a copy of one, and the alpha plane
            return 13 * pixels + 2 * file_bytes
        case "AVIF":
            # The third byte of each av1C box has the flags of depth and chroma subsampling.
            flags = re.findall(rb"av1C..(.)", head[:HEAD_BYTES], re.S)
            is_plain = flags and all(each[0] & 0x4C == 0x0C for each in flags)
            return (6 if is_plain and image.mode == "RGB" else 15) * pixels + 2 * file_bytes
        case "HEIF":  # the colour planes, and an interleaved copy of them
            samples = (4.5 if image.info.get("chroma") == 420 else 6) + 2 * ("A" in image.mode)
            return samples * (2 if image.info["bit_depth"] > 8 else 1) * pixels + 2 * file_bytes
        case "PNG" if image.info.get("loop") is not None:  # copies for blending and disposal
            return 3 * pixel_bytes * pixels + file_bytes
        case "GIF":
            return 2 * pixels
        case "BMP" if image.info.get("compression") in (1, 2):  # run lengths, expanded in Python
            return 3 * pixels
    return 0


def _coefficient_bytes(image: JpegImageFile) -> float:
    """Returns the bytes per pixel that the JPEG decoder needs for DCT coefficients.

    Only a multi-scan JPEG keeps them: two bytes per sample, even when decoded at a reduced size.
    """
    assert image.fp
    image.fp.seek(-10, 1)  # Pillow stops after the first scan's header
    is_planar = image.fp.read(5) == b"\xff\xda\0\x08\x01" and len(image.layer) > 1
    if not is_planar and not image.info.get("progressive"):
        return 0
    _, across, down, _ = zip(*image.layer, strict=True)
    samples: int = sum(h * v for _, h, v, _ in image.layer)
    full_size: int = max(across) * max(down)
    return 2 * samples / max(1, full_size)


def _tiff_bytes(image: TiffImageFile, pixel_bytes: int, file_bytes: int) -> float:
    """Estimates libtiff's buffer of one strip or tile, and Pillow's copy of a rotated page."""
    tags = image.tag_v2
    rotated_copy = pixel_bytes * math.prod(image.size) * (tags.get(Tag.Orientation, 1) != 1)
    if image.info["compression"] == "raw":
        return float(rotated_copy)
    rows = min(tags.get(Tag.RowsPerStrip, math.inf), tags[Tag.ImageLength])
    block = tags.get(Tag.TileWidth, tags[Tag.ImageWidth]) * tags.get(Tag.TileLength, rows)
    bits = max(tags.get(Tag.BitsPerSample, [1])) * tags.get(Tag.SamplesPerPixel, 1)
    if image.info["compression"] in ("jpeg", "tiff_jpeg", "webp"):
        bits *= 4  # these codecs have buffers of their own
    elif tags.get(Tag.PhotometricInterpretation) == 6:
        bits += 32  # YCbCr goes through RGBA
    packed = min(file_bytes, max(tags.get(Tag.StripByteCounts, [0])))
    return float(rotated_copy + block * bits / 8 + packed)
