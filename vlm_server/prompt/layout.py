"""Lays out a request's attachments from their headers, and enforces the limits on media."""

from functools import partial

from vlm_server.encoders.geometry import Geometry
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media.containers import is_animation, is_video
from vlm_server.prompt.media.failures import refusing
from vlm_server.prompt.media.pdf import is_pdf
from vlm_server.prompt.media_item import MediaItem
from vlm_server.prompt.messages import Attachment
from vlm_server.prompt.stills import still_items
from vlm_server.prompt.videos import video_item
from vlm_server.prompt.workers import WorkerPool
from vlm_server.settings.media import MediaLimits, ProcessorOptions
from vlm_server.types.errors import RequestError

MAX_PIXELS = 6_000_000_000  # summed over a request's images and listed frames


def with_detected_kind(attachment: Attachment) -> Attachment:
    """Marks a video file or an animation as a video, whichever type of part held it."""
    source = attachment.source
    if attachment.kind != "video" and (is_video(source) or is_animation(source)):
        return attachment._replace(kind="video")
    return attachment


def check_counts(attachments: list[Attachment], limits: MediaLimits) -> None:
    for kind, limit in limits:
        same = [each for each in attachments if (each.kind == "video") == (kind == "video")]
        if len(same) > limit:
            cause = f"the request has {len(same)} {kind}s, and this server takes at most {limit}"
            raise RequestError(cause, same[limit].param)


def is_slow(attachment: Attachment) -> bool:
    return attachment.kind == "video" or is_pdf(attachment.source)


def lay_out(
    attachments: list[Attachment],
    geometry: Geometry,
    options: ProcessorOptions,
    limits: MediaLimits,
    context: int,
    workers: WorkerPool,
    budget: RequestBudget,
) -> list[MediaItem]:
    """Returns the media items of attachments that are already loaded, under a request's options."""
    videos = sum(attachment.kind == "video" for attachment in attachments)
    spare_images = limits.image - (len(attachments) - videos)
    geometry = _with_options(geometry, options, "mm_processor_kwargs")
    call = partial(workers.call, budget.raise_if_cancelled)
    items: list[MediaItem] = []
    for attachment in attachments:
        budget.raise_if_cancelled()
        param, part_geometry = attachment.param, _for_part(geometry, attachment)
        with refusing(param, f"the {attachment.kind}"):
            if attachment.kind == "video":
                tokens = context // 2 // videos
                items.append(video_item(attachment, part_geometry, tokens, budget, call))
            else:
                pages = still_items(attachment, part_geometry, 1 + spare_images, call)
                items += pages
                spare_images -= len(pages) - 1
        if sum(item.source_pixels for item in items) > MAX_PIXELS:
            raise RequestError(f"the images have more than {MAX_PIXELS:,} pixels together", param)
    return items


def _for_part(geometry: Geometry, attachment: Attachment) -> Geometry:
    """Applies the options and the detail level of an attachment's own content part."""
    if options := attachment.options:
        if unsupported := options.model_dump(exclude_none=True).keys() - {*geometry.options}:
            cause = f"{min(unsupported)} is not supported by this model"
            raise RequestError(cause, attachment.param)
        geometry = _with_options(geometry, options, attachment.param)
    return geometry.low_detail() if attachment.low_detail else geometry


def _with_options(geometry: Geometry, options: ProcessorOptions, param: str) -> Geometry:
    try:
        return geometry.with_request_options(
            options.model_dump(include={*geometry.options}, exclude_none=True)
        )
    except ValueError as error:
        raise RequestError(str(error), param) from None
