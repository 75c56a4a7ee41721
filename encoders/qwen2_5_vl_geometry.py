"""Qwen2.5-VL's geometry: a video is one run of placeholders, whose positions encode time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from vlm_server.encoders.dynamic_resolution import (
    IMAGE_PAD,
    SAMPLING,
    VIDEO_PAD,
    DynamicResolution,
    Sides,
    edges_as_pixel_bounds,
)
from vlm_server.encoders.frame_sampling import ROUNDING_SECONDS, PeriodSampling, VideoInfo
from vlm_server.encoders.geometry import Layout
from vlm_server.encoders.options import Options
from vlm_server.text_decoder.positions import grid_positions

# The defaults of transformers' processors: the least and most pixels of an image and of a frame.
IMAGE_PIXELS = 56 * 56, 1280 * 28 * 28
FRAME_PIXELS = 128 * 28 * 28, 768 * 28 * 28
MAX_VIDEO_TOKENS = 128_000
# The published checkpoints set `max_pixels` to this value, which is the model's limit. It does not
# count as an explicit setting, so it does not enlarge the largest vision bucket.
PUBLISHED_MAX_PIXELS = 16_384 * 28 * 28
MAX_TIME_POSITION = 1 << 22  # keeps positions exact in float32


@dataclass(frozen=True)
class VideoLayout(Layout):
    time_positions: tuple[int, ...] = ()  # the M-RoPE time position of each pair of frames


class EvenSampling(PeriodSampling):
    """Cuts a video into an even number of periods."""

    def _sample_size(self, video: VideoInfo, options: Options) -> tuple[int, str | None]:
        count, name = super()._sample_size(video, options)
        if name != "fps" and count in (options.num_frames, self.num_frames):
            count = max(1, round(count / 2)) * 2
        return max(1, min(count, video.frame_count) // 2 * 2), name


@dataclass(frozen=True)
class Qwen25VLGeometry(DynamicResolution):
    markers: ClassVar[dict[str, str]] = {"image": IMAGE_PAD, "video": VIDEO_PAD}

    frame_pixels: tuple[int, int] = FRAME_PIXELS
    tokens_per_second: float = 4  # time positions for each second of video

    @classmethod
    def parse(
        cls, images: dict[str, Any], videos: dict[str, Any], patch_size: int, merge_size: int
    ) -> Self:
        """Builds it from the configs of the image processor and the video processor.

        `do_sample_frames` is not read: transformers saves its default of false, which assumes
        that the caller has already sampled the video.
        """
        videos, bounds = videos or images, _pixel_bounds(images, IMAGE_PIXELS)
        return cls(
            patch_size,
            merge_size,
            *bounds,
            frame_pixels=_pixel_bounds(videos, FRAME_PIXELS),
            sampling=EvenSampling(
                fps=videos.get("fps") or SAMPLING.fps,
                min_frames=videos.get("min_frames") or SAMPLING.min_frames,
                max_frames=videos.get("max_frames") or SAMPLING.max_frames,
                num_frames=videos.get("num_frames"),
            ),
            has_explicit_max_pixels=bounds[1] not in (IMAGE_PIXELS[1], PUBLISHED_MAX_PIXELS),
            video_options=Options(
                cap_pixels_per_frame=videos.get("cap_pixels_per_frame"),
                max_video_tokens=videos.get("max_video_tokens"),
            ),
        )

    def token_positions(self, layout: Layout) -> Iterable[tuple[int, NDArray[np.int32]]]:
        times = layout.time_positions if isinstance(layout, VideoLayout) else (0,)
        return [(0, grid_positions(times, *layout.grids[0].merged))]

    @property
    def _max_frame_pixels(self) -> float:
        return self.frame_pixels[1]

    def _time_positions(self, video: VideoInfo, times: Sequence[float]) -> tuple[int, ...]:
        """Returns each pair's time position.

        Like transformers, it spaces the pairs evenly over the video's length. If that would put a
        pair more than one frame from its real time, as in a screen recording, real times are used.
        """
        options, seconds = self.video_options, video.sampled_seconds
        starts = np.array(times[::2]) - times[0]
        has_length = options.duration or options.total_num_frames
        if options.raw_fps and options.sample_fps and not (options.frames_indices or has_length):
            stretch = options.raw_fps / options.sample_fps  # `times` count frames at `raw_fps`
            starts, seconds = starts * stretch, seconds * stretch
        if len(starts) == 1:
            return (0,)
        if max(seconds, starts[-1]) * self.tokens_per_second > MAX_TIME_POSITION:
            longest = int(MAX_TIME_POSITION / self.tokens_per_second)
            raise ValueError(f"its frames span more than {longest:,} seconds")
        fps, pairs = len(times) / seconds, np.arange(len(starts), dtype=np.float32)
        if not has_length and np.abs(starts - pairs * 2 / fps).max() > 1 / fps + ROUNDING_SECONDS:
            return tuple(map(int, (starts + ROUNDING_SECONDS) * self.tokens_per_second))
        # The products are in float32 and are rounded down last, as in transformers.
        return tuple(map(int, pairs * (np.float32(2 / fps) * np.float32(self.tokens_per_second))))

    def _frames_layout(self, sides: Sides, video: VideoInfo, times: Sequence[float]) -> Layout:
        pairs = math.ceil(len(times) / 2)
        return VideoLayout(
            self._size(sides),
            (self._grid(sides),) * pairs,
            VIDEO_PAD * pairs,
            frames_per_view=2,
            time_positions=self._time_positions(video, times),
        )

    def _read_video_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """For this family, `size` bounds each frame rather than the whole video."""
        return edges_as_pixel_bounds(super()._read_video_options(options))

    def _frame_sides(self, video: VideoInfo, frames: int, pair_tokens: float) -> Sides:
        (width, height), options, token = video.size, self.video_options, self._token_side**2
        if sides := self._exact_sides(width, height, options, self.frame_budget):
            return sides
        least = options.min_pixels or self.frame_pixels[0]
        most: float = options.max_pixels or max(self.frame_pixels[1], least)
        if options.cap_pixels_per_frame:
            total = int((options.max_video_tokens or MAX_VIDEO_TOKENS) * token * 0.9)
            most = min(most, max(2 * total // frames, int(least * 1.05)))
        if options.total_pixels:
            most = min(most, options.total_pixels / math.ceil(frames / 2))
        most = max(min(most, pair_tokens * token), options.min_pixels or 0)
        if options.min_pixels or options.max_pixels:
            self._check_not_reduced(width, height, options, most, self.frame_budget)
        return self._fit(width, height, least, min(most, self._pixel_limit(self.frame_budget)))


def _pixel_bounds(processor: dict[str, Any], default: tuple[int, int]) -> tuple[int, int]:
    """Returns a processor's least and most pixels. The `_pixels` keys win over `size`."""
    size = processor.get("size") or {"shortest_edge": default[0], "longest_edge": default[1]}
    return (
        processor.get("min_pixels") or size.get("min_pixels") or size["shortest_edge"],
        processor.get("max_pixels") or size.get("max_pixels") or size["longest_edge"],
    )
