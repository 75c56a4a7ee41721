"""Reads `multi_modal_data`: images and videos as vLLM takes them and qwen-vl-utils gives them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from vlm_server.prompt.messages import Attachment, Source, media_options
from vlm_server.settings.keys import unknown_key_message
from vlm_server.settings.media import ProcessorOptions
from vlm_server.types.errors import RequestError

PARAM = "multi_modal_data"
CHANNELS = 1, 3, 4
MAX_NORMALISED_VALUE = 3  # of an array that was scaled to 0..1, or by a mean and a deviation
MAX_VALUE = 2 * 255  # no resize overshoots this far, so a higher value is on another scale
# The keys of a video's metadata, and the options that they become.
METADATA = {
    "fps": "raw_fps",
    "frames_indices": "frames_indices",
    "total_num_frames": "total_num_frames",
    "duration": "duration",
    "do_sample_frames": "do_sample_frames",
}
IGNORED_METADATA = "video_backend", "width", "height"


def read_media(data: Any, kwargs: Any) -> tuple[list[Attachment], ProcessorOptions]:
    """Returns a prompt's images and then its videos, and its `mm_processor_kwargs`."""
    if not isinstance(data, Mapping) or data.keys() - {"image", "video"}:
        raise RequestError("must be a dict with 'image', 'video' or both", PARAM)
    videos = _each_video(data.get("video"))
    rates: list[Any] = [None] * len(videos)
    # For Qwen2.5-VL, qwen-vl-utils gives no metadata, but the rate at which each video was sampled.
    if videos and isinstance(kwargs, Mapping) and isinstance(kwargs.get("fps"), list):
        rates, kwargs = kwargs["fps"], {key: kwargs[key] for key in kwargs if key != "fps"}
        if len(rates) != len(videos):
            cause = f"fps has {len(rates)} values for {len(videos)} videos"
            raise RequestError(cause, "mm_processor_kwargs")
    options, media = media_options(kwargs), []
    for number, image in enumerate(_each_image(data.get("image"))):
        param = f"{PARAM}.image[{number}]"
        media.append(Attachment(param, "image", _image(image, param)))
    for number, (video, rate) in enumerate(zip(videos, rates, strict=True)):
        media.append(_video(video, rate, options, f"{PARAM}.video[{number}]"))
    return media, options


def _each_image(given: Any) -> list[Any]:
    if isinstance(given, list | tuple) or _dimensions(given) == 4:
        return list(given)
    return [] if given is None else [given]


def _each_video(given: Any) -> list[Any]:
    """Tells one video, which may itself be a list or a pair, from a list of videos."""
    if not isinstance(given, list | tuple):
        return [] if given is None else list(given) if _dimensions(given) == 5 else [given]
    is_frames = given and (isinstance(given[0], Image.Image) or _dimensions(given[0]) == 3)
    return [given] if is_frames or _has_metadata(given) else list(given)


def _video(given: Any, rate: Any, options: ProcessorOptions, param: str) -> Attachment:
    if isinstance(given, bytes | str):
        return Attachment(param, "video", given, options=media_options({"fps": rate}, param))
    frames, metadata = given if _has_metadata(given) else (given, None)
    if not (isinstance(frames, list | tuple) or _dimensions(frames) == 4):
        raise RequestError("must be frames, (frames, metadata), a file's bytes or a URL", param)
    metadata = {
        key: _as_python(value) for key, value in (metadata or {}).items() if value is not None
    }
    if unknown := metadata.keys() - {*METADATA, *IGNORED_METADATA}:
        raise RequestError(unknown_key_message(min(unknown), METADATA), param)
    timing = {option: metadata[key] for key, option in METADATA.items() if key in metadata}
    if isinstance(total := timing.get("total_num_frames"), float):  # as for a list of frames
        timing["total_num_frames"] = round(total)
    if "raw_fps" not in timing:
        timing["sample_fps"] = _as_python(rate)
    # The frames are taken as already sampled, unless the prompt or the metadata says otherwise.
    for level in options, options.videos_kwargs:
        if level and level.do_sample_frames is not None:
            timing["do_sample_frames"] = level.do_sample_frames
    video_options = media_options({"do_sample_frames": False} | timing, param)
    return Attachment(
        param, "video", tuple(_image(x, param) for x in frames), options=video_options
    )


def _has_metadata(given: Any) -> bool:
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    return is_pair and isinstance(given[1], Mapping | None)


def _image(given: Any, param: str) -> Source:
    if isinstance(given, bytes | str):
        return given
    if isinstance(given, Image.Image):
        given.load()  # several prompts may share it, and loading is not thread-safe
        return given
    if _dimensions(given) not in (2, 3):
        raise RequestError("must be a Pillow image, an array, a file's bytes or a URL", param)
    try:
        pixels = np.asarray(given)
    except (TypeError, RuntimeError):
        raise RequestError("a tensor must be on the CPU, as uint8 or float32", param) from None
    if pixels.dtype.kind not in "biuf":
        raise RequestError(f"an array of {pixels.dtype} is not an image", param)
    if pixels.ndim == 2 and pixels.dtype.kind != "f" and pixels.itemsize <= 4:
        return Image.fromarray(pixels)  # Pillow has modes for one bit and for sixteen
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNELS:
        pixels = pixels.transpose(1, 2, 0)  # torch has the channels first
    if not pixels.size or (pixels.ndim == 3 and pixels.shape[2] not in CHANNELS):
        raise RequestError(f"an array of shape {tuple(given.shape)} is not an image", param)
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    if pixels.dtype != np.uint8:
        rounded, highest = pixels.round(), pixels.max()
        is_normalised = highest <= MAX_NORMALISED_VALUE and (pixels != rounded).any()
        if is_normalised or highest > MAX_VALUE or not np.isfinite(pixels).all():
            raise RequestError("an array's values must run from 0 to 255", param)
        pixels = rounded.clip(0, 255).astype(np.uint8)  # resizing floats may overshoot
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _dimensions(given: Any) -> int | None:
    """Counts the dimensions of an array or a tensor, without importing torch."""
    return getattr(given, "ndim", None)


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
