"""Reads a PDF's pages as pictures."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from vlm_server.prompt.media.failures import MediaError, require_extra

Call = Callable[..., Any]  # calls a function with the arguments that follow, in another process

PIXELS_PER_POINT = 2  # 144 dpi
MAX_PAGE_SIDE = 2560


@dataclass(frozen=True)
class Page:
    document: bytes
    index: int
    scale: float
    size: tuple[int, int]
    call: Call

    def pixels(self) -> Image:
        image: Image = self.call(_render, self.document, self.index, self.scale)
        return image


def is_pdf(data: object) -> bool:
    return isinstance(data, bytes) and data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n")[:5] == b"%PDF-"


def pages(document: bytes, most: int, call: Call) -> list[Page]:
    require_extra("pdf", "pypdfium2")
    result = []
    for index, (width, height) in enumerate(call(_sizes, document, most)):
        scale = min(PIXELS_PER_POINT, MAX_PAGE_SIDE / max(width, height))
        size = math.ceil(width * scale), math.ceil(height * scale)
        result.append(Page(document, index, scale, size, call))
    return result


def _sizes(document: bytes, most: int) -> list[tuple[float, float]]:
    with _opened(document) as pdf:
        if len(pdf) > most:
            raise MediaError(f"the PDF has {len(pdf)} pages, and at most {most} more images fit")
        return [pdf.get_page_size(index) for index in range(len(pdf))]


def _render(document: bytes, index: int, scale: float) -> Image:
    with _opened(document) as pdf:
        image: Image = pdf[index].render(scale=scale).to_pil().convert("RGB")
        return image


@contextlib.contextmanager
def _opened(document: bytes) -> Iterator[Any]:
    import pypdfium2

    with contextlib.closing(pypdfium2.PdfDocument(document)) as pdf:
        pdf.init_forms()  # or what was typed into a form would not show
        yield pdf
