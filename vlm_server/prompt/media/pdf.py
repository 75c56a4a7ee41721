"""Reads a PDF's pages as pictures."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from vlm_server.prompt.media.failures import MediaError, require_extra

PIXELS_PER_POINT = 2  # 144 dpi
MAX_PAGE_SIDE = 2560
PDFIUM = threading.Lock()  # the library takes one thread at a time, even for different documents


@dataclass(frozen=True)
class Page:
    document: bytes
    index: int
    scale: float
    size: tuple[int, int]

    def pixels(self) -> Image:
        with _opened(self.document) as pdf:
            image: Image = pdf[self.index].render(scale=self.scale).to_pil().convert("RGB")
            return image


def is_pdf(data: object) -> bool:
    return isinstance(data, bytes) and data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n")[:5] == b"%PDF-"


def pages(document: bytes, most: int) -> list[Page]:
    require_extra("pdf", "pypdfium2")
    with _opened(document) as pdf:
        if len(pdf) > most:
            raise MediaError(f"the PDF has {len(pdf)} pages, and at most {most} more images fit")
        sizes = [pdf.get_page_size(index) for index in range(len(pdf))]
    result = []
    for index, (width, height) in enumerate(sizes):
        scale = min(PIXELS_PER_POINT, MAX_PAGE_SIDE / max(width, height))
        size = math.ceil(width * scale), math.ceil(height * scale)
        result.append(Page(document, index, scale, size))
    return result


@contextlib.contextmanager
def _opened(document: bytes) -> Iterator[Any]:
    import pypdfium2

    with PDFIUM, contextlib.closing(pypdfium2.PdfDocument(document)) as pdf:
        pdf.init_forms()  # or what was typed into a form would not show
        yield pdf
