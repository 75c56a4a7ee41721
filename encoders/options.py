"""The processor options that users set for images or videos. Defaults are in each geometry."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self


@dataclass(frozen=True)
class Options:
    """The server's, a request's and a part's options, merged in that order. None means unset."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    shortest_edge: int | None = None  # the two keys of `size`
    longest_edge: int | None = None
    resized_width: int | None = None
    resized_height: int | None = None
    do_resize: bool | None = None
    cap_pixels_per_frame: bool | None = None
    max_video_tokens: int | None = None
    do_image_splitting: bool | None = None
    max_soft_tokens: int | None = None

    do_sample_frames: bool | None = None
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    video_start: float | None = None
    video_end: float | None = None

    sample_fps: float | None = None
    raw_fps: float | None = None
    frames_indices: Sequence[int] | None = None
    total_num_frames: int | None = None
    duration: float | None = None

    def updated(self, given: dict[str, Any]) -> Self:
        """Returns these options updated with `given`, dropping earlier ones that contradict it."""
        if not given:
            return self
        dropped: dict[str, Any] = {}
        for names, overridden in OVERRIDES:
            if given.keys() & names:
                dropped |= dict.fromkeys(overridden)
        for lower, upper in RANGES:
            if given.get(lower, 0) > (getattr(self, upper) or float("inf")):
                dropped[upper] = given[lower]
            if given.get(upper, float("inf")) < (getattr(self, lower) or 0):
                dropped[lower] = given[upper]
        return replace(self, **dropped | given)


NO_OPTIONS = Options()
_COUNTS = "do_sample_frames", "fps", "sample_fps", "num_frames"
_SIZES = "min_pixels", "max_pixels", "total_pixels", "shortest_edge", "longest_edge"
# Options are merged in order: server, request, part. Setting any key in a pair's first tuple clears
# the earlier values of the keys in its second.
OVERRIDES = (
    (("fps", "sample_fps"), _COUNTS),
    (("num_frames", "min_frames", "max_frames"), ("do_sample_frames", "num_frames")),
    ((*_SIZES, "resized_width"), ("do_resize", "resized_width", "resized_height")),
    (("total_pixels", "longest_edge"), ("total_pixels", "longest_edge")),
)
RANGES = (
    ("min_pixels", "max_pixels"),
    ("shortest_edge", "longest_edge"),
    ("min_frames", "max_frames"),
)
# The keys of mm_processor_kwargs that most geometries are given.
_LEFT_OUT = "shortest_edge", "longest_edge", "max_soft_tokens"
OPTION_KEYS = (
    *(field.name for field in fields(Options) if field.name not in _LEFT_OUT),
    *("size", "max_image_size", "images_kwargs", "videos_kwargs"),
)


def for_kind(options: dict[str, Any], scope: str) -> dict[str, Any]:
    """Flattens mm_processor_kwargs for one `scope`: "images_kwargs" or "videos_kwargs"."""
    flat: dict[str, Any] = {}
    for level in options, options.get(scope, {}):
        flat |= level | level.get("size", {})
    return {key: flat[key] for key in flat.keys() - {"size", "images_kwargs", "videos_kwargs"}}


def refuse(given: dict[str, Any], *names: str) -> None:
    """Raises a ValueError if any of the named options is given."""
    for name in names:
        if name in given:
            raise ValueError(f"{name} is not supported for this model")
