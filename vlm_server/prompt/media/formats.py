"""Tells image formats apart by their first bytes, and opens them with Pillow."""

import contextlib
import re
import warnings
import zlib
from typing import IO

from PIL import Image, PngImagePlugin, UnidentifiedImageError

from vlm_server.prompt.media.failures import MediaError

# Only these formats are tried, because Pillow hands some others to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
MAX_PIXELS = 256_000_000
MAX_SIDE = 65_535
MAX_PROFILE_BYTES = 8 << 20
MAX_LOCAL_WEBP_BYTES = 8 << 20
HEAD_BYTES = 64 << 10

PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PLAIN_BMP = re.compile(rb"BM.{12}(\x0c\0\0\0|.\0\0\0.{12}[\0\3]\0\0\0)", re.S)
OTHER_IMAGE = re.compile(rb"GIF8[79]a|RIFF....WEBP|....ftyp|BM.{13}\0\0\0", re.S)
CAMERA_RAW = re.compile(
    rb"II\*\0....CR\x02|....ftypcrx |II.{4}HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|FOVb|\0MRM", re.S
)
ROOT_TAG = re.compile(rb"<(?:!doctype\s+|\w{1,20}:)?(svg|html)[\s>/]", re.I)

if Image.MAX_IMAGE_PIXELS:  # Pillow's default limit would refuse a 200-megapixel phone photo
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PROFILE_BYTES)
# Pillow warns of a file's size and its damaged metadata, which are not the operator's concern.
for category in Image.DecompressionBombWarning, UserWarning:
    warnings.filterwarnings("ignore", category=category, module=r"PIL\.")


def is_image(data: bytes) -> bool:
    return data.startswith((JPEG, PNG, *TIFF)) or bool(OTHER_IMAGE.match(data)) or _is_svg(data)


def is_animated_png(data: bytes) -> bool:
    return data.startswith(PNG) and b"\0\0\0\x08acTL" in data[:HEAD_BYTES]


def needs_worker(data: bytes) -> bool:
    """Whether even the header is parsed only in a worker process.

    HEIC's library gets no more security fixes. In the other formats a small file can make Pillow
    take any time or memory, or hold the GIL, before its size has been checked.
    """
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        is_animated = data[12:16] == b"VP8X" and int.from_bytes(data[20:21]) & 2
        return bool(is_animated) or len(data) > MAX_LOCAL_WEBP_BYTES
    if data.startswith(TIFF) or is_animated_png(data):
        return True
    return bool(OTHER_IMAGE.match(data)) and not PLAIN_BMP.match(data)


def check_format(data: bytes) -> None:
    if CAMERA_RAW.match(data):
        raise camera_raw()
    if _is_svg(data):
        raise MediaError("the image is an SVG, which is not supported; send it as a PNG or a PDF")
    if not is_image(data):
        raise _unknown()


def open_image(file: IO[bytes]) -> Image.Image:
    formats: tuple[str, ...] = FORMATS[:-1]
    if file.read(8)[4:] == b"ftyp":
        import pi_heif  # this branch runs only in a worker process

        pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
        formats = FORMATS
    file.seek(0)
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError:
        raise _unknown() from None
    except Image.DecompressionBombError:
        raise _too_large() from None


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large()
    if not width * height:
        raise MediaError("the image has no pixels")


def camera_raw() -> MediaError:
    return MediaError("the image is a camera raw file, which is not supported; send it as a JPEG")


def _is_svg(data: bytes) -> bool:
    head = data[:HEAD_BYTES]
    if head.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
    # Strip byte order marks, white space, and the zero bytes of UTF-16 text.
    head = head.lstrip(b"\0\xef\xbb\xbf\xff\xfe \t\r\n")
    tag = ROOT_TAG.search(head.replace(b"\0", b"")) if head.startswith(b"<") else None
    return tag is not None and tag[1].lower() == b"svg"


def _unknown() -> MediaError:
    return MediaError(f"the data is not an image in any of: {', '.join(FORMATS)}; or it is damaged")


def _too_large() -> MediaError:
    return MediaError(f"the image has more than {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side")
