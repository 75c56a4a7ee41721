"""Lays out a picture, or each page of a document, from its header."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from PIL.Image import Image

from vlm_server.encoders.geometry import Geometry
from vlm_server.prompt.claim import Claim
from vlm_server.prompt.figures import Figure, fitted
from vlm_server.prompt.media import pdf
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.images import Picture
from vlm_server.prompt.messages import Attachment
from vlm_server.prompt.workers import Workers


def is_slow_still(attachment: Attachment) -> bool:
    """Whether reading its header may take long."""
    return pdf.is_pdf(attachment.source)


def still_figures(
    attachment: Attachment, geometry: Geometry, max_pages: int, workers: Workers, claim: Claim
) -> list[Figure]:
    source = attachment.source
    assert isinstance(source, bytes | Image)
    file = hashlib.sha256(source).digest() if isinstance(source, bytes) else None
    stills = _stills(source, attachment.kind, max_pages, partial(workers.call, claim.check_open))
    return [
        _still(attachment.param, each, file and (file, n), geometry)
        for n, each in enumerate(stills)
    ]


def _stills(
    source: bytes | Image, kind: str, most: int, call: pdf.Call
) -> Sequence[Picture | pdf.Page]:
    if isinstance(source, bytes) and pdf.is_pdf(source):
        return pdf.pages(source, most, call)
    try:
        return [Picture(source)]
    except MediaError as error:
        raise MediaError(f"the file is no PDF, and {error}" if kind == "file" else error) from None


def _still(param: str, still: Picture | pdf.Page, origin: Hashable, geometry: Geometry) -> Figure:
    def views() -> Iterator[list[Image]]:
        return ([view] for view in geometry.views(still.pixels(), layout))

    layout = fitted(lambda: geometry.layout(*still.size))
    pixels, is_page = still.size[0] * still.size[1], isinstance(still, pdf.Page)
    return Figure(param, "image", layout, views, pixels, origin, is_slow=is_page)
