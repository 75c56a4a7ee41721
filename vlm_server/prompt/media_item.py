"""A picture, a page or a clip: what takes one marker's place in the prompt."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from PIL.Image import Image

from vlm_server.encoders.geometry import Layout
from vlm_server.prompt.media.failures import MediaError


class MediaItem(NamedTuple):
    param: str
    kind: str  # of the part that the chat template is given
    layout: Layout
    views: Callable[[], Iterable[list[Image]]]  # each view's frames; this does the decoding
    source_pixels: int = 0
    origin: Hashable = None  # with the layout, it decides the views; None for pixels in memory
    is_slow: bool = False  # a clip or a page, whose size says little of its time
    decode_bytes: int = 0  # the peak memory of `views`


def fitted(make: Callable[[], Layout]) -> Layout:
    """A geometry refuses a size with a ValueError, whose message is for the user."""
    try:
        return make()
    except ValueError as error:
        raise MediaError(error) from None
