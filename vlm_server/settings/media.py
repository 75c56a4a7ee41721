"""The options for images and video, which both the settings and requests may give."""

import logging
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from vlm_server.settings.keys import StrictModel

log = logging.getLogger(__name__)


class MediaLimits(StrictModel):
    image: NonNegativeInt = 100
    video: NonNegativeInt = 4

    @model_validator(mode="before")
    @classmethod
    def _only_counts(cls, given: Any) -> Any:
        """vLLM also takes {"count": 1, "width": 512}, whose sizes only guide its memory profile."""
        if not isinstance(given, dict):
            return given
        counts = {k: v.get("count") if isinstance(v, dict) else v for k, v in given.items()}
        if counts.pop("audio", 0):
            log.warning("limit_mm_per_prompt.audio has no effect: requests with audio are refused")
        return {kind: count for kind, count in counts.items() if count is not None}


Count = Annotated[int, Field(gt=0, lt=2**40)]
Index = Annotated[int, Field(ge=0, lt=2**30)]
Rate = Annotated[float, Field(gt=0, le=1000)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]

# Options of transformers, vLLM and qwen-vl-utils that are not implemented. Each lists the values
# that match this server's fixed behaviour. Those are accepted, and any other value is refused.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "crop_size": (),
    "default_to_square": (False,),
    "do_center_crop": (False,),
    "do_convert_rgb": (True,),
    "do_normalize": (True,),
    "do_pad": (True,),
    "do_rescale": (True,),
    "image_mean": (),
    "image_seq_len": (),
    "image_seq_length": (),
    "image_std": (),
    "max_duration": (),
    "merge_size": (),
    "pad_size": (),
    "patch_size": (),
    "resample": (),
    "rescale_factor": (1 / 255,),
    "skip_secs": (),
    "temporal_patch_size": (),
    "use_audio_in_video": (False,),
    "video_metadata": (),
    # These choose how another library decodes or returns its tensors.
    "backend": (),
    "data_format": (),
    "device": (),
    "disable_grouping": (),
    "frame_recovery": (True,),
    "hw_decoders": (),
    "input_data_format": (),
    "num_ffmpeg_threads": (),
    "return_metadata": (),
    "return_row_col_info": (),
    "return_tensors": (),
    "seek_mode": ("exact",),
    "video_backend": (),
}


class Size(StrictModel):
    """transformers' `size`: areas in pixels for Qwen models, and side lengths for SmolVLM."""

    shortest_edge: Count | None = None
    longest_edge: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_only_edges(cls, given: Any) -> Any:
        others = {"height", "width", "max_height", "max_width", "min_pixels", "max_pixels"}
        if isinstance(given, int | list) or (isinstance(given, dict) and given.keys() & others):
            raise ValueError("this form is not supported; give shortest_edge or longest_edge")
        return given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_order(self, "shortest_edge", "longest_edge")
        return self


class MediaOptions(StrictModel):
    """The preprocessing options, which docs/media-options.md explains."""

    min_pixels: Count | None = None
    max_pixels: Count | None = None
    total_pixels: Count | None = None
    size: Size | None = None
    resized_width: Count | None = None
    resized_height: Count | None = None
    do_resize: bool | None = None
    cap_pixels_per_frame: bool | None = None
    max_video_tokens: Count | None = None
    do_image_splitting: bool | None = None
    max_image_size: Size | None = None
    max_soft_tokens: Count | None = None

    do_sample_frames: bool | None = None
    fps: Rate | None = None
    num_frames: Count | None = None
    min_frames: Count | None = None
    max_frames: Count | None = None
    video_start: Seconds | None = None
    video_end: Seconds | None = None

    # These keys give the timestamps of a video that is sent as a list of frames.
    sample_fps: Rate | None = None
    raw_fps: Rate | None = None
    frames_indices: list[Index] | None = Field(None, fail_fast=True)
    total_num_frames: Count | None = None
    duration: Seconds | None = None

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for name, harmless in UNSUPPORTED.items():
            if given.pop(name, None) not in (None, *harmless):
                raise ValueError(f"{name} is not supported")
        nframes = given.pop("nframes", None)  # qwen-vl-utils' name
        if nframes is not None and given.setdefault("num_frames", nframes) != nframes:
            raise ValueError("nframes and num_frames differ")
        if isinstance(rates := given.get("fps"), list):  # qwen-vl-utils gives one for each video
            if any(rate != rates[0] for rate in rates):
                raise ValueError("a list of different fps is not supported; give each on its part")
            given["fps"] = rates[0] if rates else None
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_order(self, "min_pixels", "max_pixels")
        _check_order(self, "min_frames", "max_frames")
        if (self.resized_width is None) != (self.resized_height is None):
            raise ValueError("resized_width and resized_height must be given together")
        return self


class ProcessorOptions(MediaOptions):
    images_kwargs: MediaOptions | None = None
    videos_kwargs: MediaOptions | None = None


class MediaIoOptions(StrictModel):
    video: MediaOptions = Field(default_factory=MediaOptions)
    image: dict[str, Any] = Field({})
    audio: dict[str, Any] = Field({})

    def under(self, options: ProcessorOptions) -> ProcessorOptions:
        """Returns `options`, with these video options as defaults."""
        video = self.video.model_dump(exclude_none=True)
        if video.keys() >= {"fps", "num_frames"}:  # vLLM takes whichever gives fewer frames
            video["max_frames"] = video.pop("num_frames")
        given = options.model_dump(exclude_none=True)
        scoped = given.get("videos_kwargs", {})
        if (given | scoped).keys() & {"fps", "num_frames"}:
            video = {key: value for key, value in video.items() if key not in ("fps", "num_frames")}
        if not (video := {key: value for key, value in video.items() if key not in given}):
            return options
        return ProcessorOptions(**given | {"videos_kwargs": video | scoped})

    @field_validator("video", mode="before")
    @classmethod
    def _without_unlimited(cls, given: Any) -> Any:
        """Drops vLLM's -1, which means the same as no value: the model's processor decides."""
        return {k: v for k, v in given.items() if v != -1} if isinstance(given, dict) else given

    @field_validator("image")
    @classmethod
    def _on_white(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key, value in given.items():
            if key != "rgba_background_color" or value not in ([255] * 3, (255,) * 3):
                raise ValueError(f"{key} is not supported: images become RGB, on white")
        return given


# The keys of a content part that are options for its image or video.
OPTION_NAMES = frozenset({*ProcessorOptions.model_fields, *UNSUPPORTED, "nframes"})


def _check_order(keys: StrictModel, lower: str, upper: str) -> None:
    least, most = getattr(keys, lower), getattr(keys, upper)
    if least and most and least > most:
        raise ValueError(f"{lower} {least} is above {upper} {most}")
