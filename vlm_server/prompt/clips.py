"""Chooses a clip's frames and lays them out, before they are decoded."""

import hashlib
from collections.abc import Iterator

from PIL.Image import Image

from vlm_server.encoders.geometry import Geometry
from vlm_server.prompt.claim import Claim
from vlm_server.prompt.figures import Figure, fitted
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.video import Clip
from vlm_server.prompt.messages import Attachment


def clip_figure(attachment: Attachment, geometry: Geometry, tokens: int, claim: Claim) -> Figure:
    """The clip may take about `tokens` of the context."""
    if not isinstance(source := attachment.source, bytes):
        raise MediaError("a video must be a URL or a file's bytes")
    clip = Clip(source, claim.check_open)
    indices = clip.sample(geometry.frames_wanted(clip.seconds, tokens))
    width, height = clip.size
    layout = fitted(lambda: geometry.clip_layout(width, height, clip.times(indices), tokens))
    kind = "video" if "video" in geometry.markers else "image"

    def views() -> Iterator[list[Image]]:
        return geometry.clip_views(clip.frames(indices), layout)

    origin = hashlib.sha256(source).digest(), tuple(indices)
    return Figure(
        attachment.param, kind, layout, views, 0, origin, True, decode_bytes=clip.decode_bytes
    )
