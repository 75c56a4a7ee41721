"""Reads a PDF's pages as pictures."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, Self

from PIL.Image import Image

from vlm_server.prompt.media.failures import MediaError, require_extra
from vlm_server.prompt.media.formats import MAX_SIDE, is_image
from vlm_server.prompt.media.images import Resize
from vlm_server.prompt.media.isolation import Call, call_with_file, transfer_bytes

SIGNATURE = b"%PDF-"
MAX_STRAY_BYTES = 4096
PIXELS_PER_POINT = 2  # 144 dpi
RENDERED_PIXELS = 2560 * 2560  # the most pixels rendered for a page, unless its layout needs more
OVERLAP_POINTS = 36  # pieces of a cut page overlap, so that each line of text is whole in one piece
BITMAP_BYTES = 12  # for each pixel: PDFium's bitmap, a layer for transparency, and Pillow's copy
CONTENT_BYTES = 32 << 20  # an allowance for fonts and images; the worker's limit bounds the rest


@dataclass(frozen=True)
class Page:
    document: memoryview
    index: int
    points: tuple[float, float]  # the width and height of what is shown
    call: Call
    crop: tuple[float, ...] = (0, 0, 0, 0)  # points that are left out: left, bottom, right, top
    pixels_per_point: float = PIXELS_PER_POINT

    @property
    def size(self) -> tuple[int, int]:
        """The size at full resolution, which decides the layout. The rendering may be smaller."""
        return self._scaled(self._scale(math.inf))

    def decoded_size(self, needed_pixels: int = 0) -> tuple[int, int]:
        return self._scaled(self._scale(needed_pixels))

    def peak_bytes(self, needed_pixels: int = 0) -> int:
        bitmaps = BITMAP_BYTES * math.prod(self.decoded_size(needed_pixels))
        return bitmaps + CONTENT_BYTES + transfer_bytes(len(self.document))

    def pixels(self) -> Image:
        return self.views(_unresized)[0]

    def views(self, resize: Resize, needed_pixels: int = 0) -> list[Image]:
        arguments = self.index, self._scale(needed_pixels), self.crop, resize
        return call_with_file(self.call, _render, self.document, *arguments)

    def at_least(self, size: tuple[int, int]) -> Self:
        """Raises the resolution, if the page would otherwise be enlarged to reach `size`."""
        needed = max(size[0] / self.points[0], size[1] / self.points[1])
        return replace(self, pixels_per_point=max(self.pixels_per_point, needed))

    def pieces(self, count: int) -> list[Self]:
        """Cuts a long page into `count` overlapping pieces, top to bottom or left to right."""
        width, height = self.points
        step = (max(width, height) - OVERLAP_POINTS) / count
        length = step + OVERLAP_POINTS
        margins = [(n * step, (count - 1 - n) * step) for n in range(count)]
        if height > width:
            return [replace(self, points=(width, length), crop=(0, b, 0, a)) for a, b in margins]
        return [replace(self, points=(length, height), crop=(a, 0, b, 0)) for a, b in margins]

    def _scale(self, needed_pixels: float) -> float:
        by_area = math.sqrt(max(needed_pixels, RENDERED_PIXELS) / math.prod(self.points))
        return min(self.pixels_per_point, MAX_SIDE / max(self.points), by_area)

    def _scaled(self, scale: float) -> tuple[int, int]:
        return math.ceil(self.points[0] * scale), math.ceil(self.points[1] * scale)


def is_pdf(data: object) -> bool:
    """Whether the data is a PDF. Stray bytes may come first, but no image or archive header."""
    if not isinstance(data, bytes) or SIGNATURE not in data[: MAX_STRAY_BYTES + len(SIGNATURE)]:
        return False
    is_archive = data.startswith(b"PK\3\4") or data[257:262] == b"ustar"
    return data.startswith(SIGNATURE) or not (is_archive or is_image(data))


def pages(data: bytes, max_pages: int, call: Call) -> list[Page]:
    require_extra("pdf", "pypdfium2")
    document = memoryview(data)[data.index(SIGNATURE) :]
    sizes = call_with_file(call, _sizes, document, max_pages)
    return [Page(document, index, points, call) for index, points in enumerate(sizes)]


def _sizes(file: IO[bytes], max_pages: int) -> list[tuple[float, float]]:
    from vlm_server.prompt.media.pdf_checks import check_document

    with _opened(file) as pdf:
        if len(pdf) > max_pages:
            raise MediaError(
                f"the PDF has {len(pdf)} pages, and at most {max_pages} more images fit"
            )
        check_document(pdf)
        return [pdf.get_page_size(index) for index in range(len(pdf))]


def _render(
    file: IO[bytes], index: int, scale: float, crop: tuple[float, ...], resize: Resize
) -> list[Image]:
    from vlm_server.prompt.media.pdf_checks import check_glyphs, check_images

    with _opened(file) as pdf:
        check_images(page := pdf[index])
        image = page.render(scale=scale, crop=crop).to_pil().convert("RGB")
        check_glyphs(pdf, index)
    return resize(image)


def _unresized(image: Image) -> list[Image]:
    return [image]


@contextlib.contextmanager
def _opened(file: IO[bytes]) -> Iterator[Any]:
    import pypdfium2

    with contextlib.closing(pypdfium2.PdfDocument(file)) as pdf:
        pdf.init_forms()  # without this, the values in form fields are not rendered
        yield pdf
