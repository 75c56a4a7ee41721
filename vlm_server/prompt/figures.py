"""Lays attachments out for a model, from their headers alone, and within the limits."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from PIL.Image import Image

from vlm_server.encoders.geometry import Geometry, Layout
from vlm_server.prompt.claim import Claim
from vlm_server.prompt.media import pdf
from vlm_server.prompt.media.failures import MediaError, refusing
from vlm_server.prompt.media.images import Picture
from vlm_server.prompt.media.video import Clip
from vlm_server.prompt.messages import Attachment
from vlm_server.prompt.workers import Workers
from vlm_server.settings.settings import MediaLimits
from vlm_server.types.errors import RequestError

MAX_PIXELS = 6_000_000_000  # over all of a request's pictures


class Figure(NamedTuple):
    """A picture, a page or a clip: what takes one marker's place in the prompt."""

    param: str
    kind: str  # of the part that the chat template is given
    layout: Layout
    views: Callable[[], Iterable[list[Image]]]  # each view's frames; this does the decoding
    source_pixels: int = 0
    origin: Hashable = None  # with the layout, it decides the views; None for pixels in memory
    is_slow: bool = False  # a clip or a page, whose size says little of its time


def check_counts(attachments: list[Attachment], limits: MediaLimits) -> None:
    for kind, most in limits:
        same = [each for each in attachments if (each.kind == "video") == (kind == "video")]
        if len(same) > most:
            cause = f"the request has {len(same)} {kind}s, and this server takes at most {most}"
            raise RequestError(cause, same[most].param)


def is_slow(attachment: Attachment) -> bool:
    return attachment.kind == "video" or pdf.is_pdf(attachment.source)


def lay_out(
    attachments: list[Attachment],
    geometry: Geometry,
    limits: MediaLimits,
    context: int,
    renderers: Workers,
    claim: Claim,
) -> list[Figure]:
    """The attachments' sources must have been loaded."""
    clips = sum(attachment.kind == "video" for attachment in attachments)
    spare_images = limits.image - (len(attachments) - clips)
    figures: list[Figure] = []
    for param, kind, source, low_detail in attachments:
        assert not isinstance(source, str)
        claim.check_open()
        own = geometry.low_detail() if low_detail else geometry
        file = hashlib.sha256(source).digest() if isinstance(source, bytes) else None
        with refusing(param, f"the {kind}"):
            if kind == "video":
                figures.append(_clip(param, source, file, own, context // 2 // clips, claim))
                continue
            stills = _stills(
                source, kind, 1 + spare_images, partial(renderers.call, claim.check_open)
            )
            spare_images -= len(stills) - 1
            figures += (
                _still(param, each, file and (file, n), own) for n, each in enumerate(stills)
            )
        if sum(figure.source_pixels for figure in figures) > MAX_PIXELS:
            raise RequestError(f"the images have more than {MAX_PIXELS:,} pixels together", param)
    return figures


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

    layout = _fitted(lambda: geometry.layout(*still.size))
    pixels, is_page = still.size[0] * still.size[1], isinstance(still, pdf.Page)
    return Figure(param, "image", layout, views, pixels, origin, is_slow=is_page)


def _clip(
    param: str, source: bytes | Image, file: Hashable, geometry: Geometry, tokens: int, claim: Claim
) -> Figure:
    if not isinstance(source, bytes):
        raise MediaError("a video must be a URL or a file's bytes")
    clip = Clip(source, claim.check_open)
    indices = clip.sample(geometry.frames_wanted(clip.seconds, tokens))
    width, height = clip.size
    layout = _fitted(lambda: geometry.clip_layout(width, height, clip.times(indices), tokens))
    kind = "video" if "video" in geometry.markers else "image"

    def views() -> Iterator[list[Image]]:
        return geometry.clip_views(clip.frames(indices), layout)

    return Figure(param, kind, layout, views, origin=(file, tuple(indices)), is_slow=True)


def _fitted(make: Callable[[], Layout]) -> Layout:
    try:
        return make()
    except ValueError as error:
        raise MediaError(error) from None
