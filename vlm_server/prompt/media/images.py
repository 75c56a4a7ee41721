"""Reads an image as a browser shows it: its size from the header, its pixels only when wanted."""

import math
from collections.abc import Callable

from PIL.Image import Image

from vlm_server.prompt.media.decoding import decode, decode_in_worker, read_headers
from vlm_server.prompt.media.formats import check_format, needs_worker
from vlm_server.prompt.media.headers import Header, read_header
from vlm_server.prompt.media.isolation import (
    Call,
    call_in_new_worker,
    call_with_file,
    transfer_bytes,
)

Resize = Callable[[Image], list[Image]]  # makes a picture's views; it must pickle

RESULT_BYTES_PER_PIXEL = 20  # of an image that a worker returns, counting every copy


class Picture:
    """One image. A file of several pages is refused, unless `header` chooses one."""

    def __init__(
        self, source: bytes | Image, call: Call = call_in_new_worker, header: Header | None = None
    ) -> None:
        self._source, self._call = source, call
        self._header = header or _headers(source, 1, call)[0]
        self._is_isolated = isinstance(source, bytes) and (
            needs_worker(source) or self._header.holds_gil
        )
        self.size = self._header.size

    @property
    def decode_bytes(self) -> int:
        """The peak memory of `pixels`."""
        result = RESULT_BYTES_PER_PIXEL * math.prod(self.decoded_size()) * self._is_isolated
        return max(self.peak_bytes(), result)

    def decoded_size(self, needed_pixels: int = 0) -> tuple[int, int]:
        """Returns the size after decoding, which reduces a huge picture towards `needed_pixels`."""
        factor = math.prod(self._header.reduction(needed_pixels))
        return math.ceil(self.size[0] / factor), math.ceil(self.size[1] / factor)

    def peak_bytes(self, needed_pixels: int = 0) -> int:
        """The memory that `views` takes before it resizes."""
        peak = self._header.peak_bytes(needed_pixels)
        if isinstance(self._source, bytes) and self._is_isolated:
            return peak + transfer_bytes(len(self._source))
        return peak

    def pixels(self) -> Image:
        """Returns upright sRGB, with white behind transparency. It may be smaller than `size`."""
        return (
            self.views(_copied)[0] if self._is_isolated else decode(self._source, self._header, 0)
        )

    def views(self, resize: Resize, needed_pixels: int = 0) -> list[Image]:
        """Decodes and resizes in one process, so that a worker sends back only the views."""
        if isinstance(self._source, bytes) and self._is_isolated:
            arguments = self._header, needed_pixels, resize
            return call_with_file(self._call, decode_in_worker, self._source, *arguments)
        return resize(decode(self._source, self._header, needed_pixels))


def pictures(source: bytes | Image, max_pages: int, call: Call) -> list[Picture]:
    """Returns a picture for each page of a TIFF or top-level image of a HEIF file, else one."""
    return [Picture(source, call, header) for header in _headers(source, max_pages, call)]


def _headers(source: bytes | Image, max_pages: int, call: Call) -> list[Header]:
    if isinstance(source, Image):
        return [read_header(source)]
    check_format(source)
    if needs_worker(source):
        return call_with_file(call, read_headers, source, max_pages)
    return read_headers(source, max_pages)


def _copied(image: Image) -> list[Image]:
    """Copies an image into Pillow's base class, so that unpickling it imports no parser."""
    return [image.copy()]
