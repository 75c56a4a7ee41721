"""Lays out an image, or each page of a document, from its header."""

import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from PIL.Image import Image

from vlm_server.encoders.geometry import Geometry
from vlm_server.prompt.media import pdf
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.formats import needs_worker
from vlm_server.prompt.media.images import RESULT_BYTES_PER_PIXEL, Picture, pictures
from vlm_server.prompt.media.isolation import Call
from vlm_server.prompt.media_item import Document, MediaItem, checked_layout
from vlm_server.prompt.messages import Attachment

LONG_PAGE_RATIO = 3


def is_parsed_in_worker(attachment: Attachment) -> bool:
    """Whether the attachment's header is read in a worker process."""
    return isinstance(attachment.source, bytes) and needs_worker(attachment.source)


def still_items(
    attachment: Attachment, geometry: Geometry, max_pages: int, call: Call
) -> list[MediaItem]:
    source = attachment.source
    assert isinstance(source, bytes | Image)
    digest = hashlib.sha256(source).digest() if isinstance(source, bytes) else None
    stills = _stills(source, attachment.kind, geometry, max_pages, call)
    first = stills[0] if stills else None
    document = Document(digest, first.document) if digest and isinstance(first, pdf.Page) else None
    # The origin includes the number of items, which changes if long pages are cut differently.
    return [
        _still_item(attachment.param, each, digest and (digest, n, len(stills)), geometry, document)
        for n, each in enumerate(stills)
    ]


def _stills(
    source: bytes | Image, kind: str, geometry: Geometry, max_pages: int, call: Call
) -> Sequence[Picture | pdf.Page]:
    if isinstance(source, bytes) and pdf.is_pdf(source):
        pages = pdf.pages(source, max_pages, call)
        counts = [_piece_count(page, geometry) for page in pages]
        if (total := sum(counts)) > max_pages:
            cause = f"the PDF's long pages make {total} images"
            raise MediaError(f"{cause}, and at most {max_pages} more images fit")
        return [
            piece
            for page, count in zip(pages, counts, strict=True)
            for piece in (page.pieces(count) if count > 1 else [page])
        ]
    try:
        return pictures(source, max_pages, call)
    except MediaError as error:
        cause = f"the file is not a PDF, and {error}" if kind == "file" else str(error)
        raise MediaError(cause) from None


def _piece_count(page: pdf.Page, geometry: Geometry) -> int:
    """Returns the number of pieces to cut a page into.

    Some models scale every image to a fixed area, or to a fixed longest side before they tile it.
    For those, a long page is cut up to keep about 72 dpi.
    """
    short, long = sorted(page.points)
    layout = checked_layout(lambda: geometry.layout(*page.size))
    if long <= LONG_PAGE_RATIO * short or not (layout.fills_budget or len(layout.grids) > 1):
        return 1
    length = math.prod(layout.size) / short if layout.fills_budget else max(layout.size)
    return math.ceil(long / max(length, 2 * short))


def _still_item(
    param: str,
    still: Picture | pdf.Page,
    origin: Hashable,
    geometry: Geometry,
    document: Document | None,
) -> MediaItem:
    def views() -> Iterator[list[Image]]:
        return ([view] for view in still.views(partial(geometry.views, layout=layout), view_pixels))

    layout = checked_layout(lambda: geometry.layout(*still.size))
    if layout.fills_budget and isinstance(still, pdf.Page):
        still = still.at_least(layout.size)
    view_pixels, is_page = math.prod(layout.size), isinstance(still, pdf.Page)
    width, height = still.decoded_size(view_pixels)
    # Pillow resizes horizontally and then vertically, and holds the source and both results.
    resizing = 4 * (width + layout.size[0]) * height + RESULT_BYTES_PER_PIXEL * view_pixels
    peak = max(still.peak_bytes(view_pixels), resizing)
    pixels = width * height if is_page else math.prod(still.size)
    resized = partial(still.views, needed_pixels=view_pixels)
    return MediaItem(
        param, "image", layout, views, pixels, origin, is_page, peak, resized, document
    )
