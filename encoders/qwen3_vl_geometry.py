"""Qwen3-VL's geometry: a video has one pixel budget, and each pair of frames has a timestamp."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from vlm_server.encoders.dynamic_resolution import (
    IMAGE_PAD,
    SAMPLING,
    VIDEO_PAD,
    DynamicResolution,
    Sides,
)
from vlm_server.encoders.frame_sampling import FrameSampling, VideoInfo
from vlm_server.encoders.geometry import Layout
from vlm_server.encoders.options import Options

VIDEO_PIXELS = (4096, 25_165_824)  # the default minimum and maximum, summed over all frames
# The published checkpoints have this `size`. It is the model's limit rather than a request.
PUBLISHED_MAX_PIXELS = 16_384 * 32 * 32
MAX_PAIR_TOKENS = 768  # the default cap for a pair of frames
VIDEO_MARKER = f"<|vision_start|>{VIDEO_PAD}<|vision_end|>"
# These keys of the checkpoint's video processor config are applied as if a user had set them.
VIDEO_KEYS = "cap_pixels_per_frame", "max_video_tokens"


@dataclass(frozen=True)
class Qwen3VLGeometry(DynamicResolution):
    markers: ClassVar[dict[str, str]] = {"image": IMAGE_PAD, "video": VIDEO_MARKER}

    video_pixels: tuple[int, int] = VIDEO_PIXELS

    @classmethod
    def parse(
        cls, images: dict[str, Any], videos: dict[str, Any], patch_size: int, merge_size: int
    ) -> Self:
        """Builds it from the configs of the image processor and the video processor."""
        size = videos.get("size")
        most = images.get("max_pixels") or images["size"]["longest_edge"]
        return cls(
            patch_size,
            merge_size,
            # Despite their names, shortest_edge and longest_edge are areas in pixels.
            min_pixels=images.get("min_pixels") or images["size"]["shortest_edge"],
            max_pixels=most,
            video_pixels=(size["shortest_edge"], size["longest_edge"]) if size else VIDEO_PIXELS,
            sampling=FrameSampling(
                fps=videos.get("fps", SAMPLING.fps) or 1e6,  # null means every frame
                min_frames=videos.get("min_frames") or SAMPLING.min_frames,
                max_frames=videos.get("max_frames") or SAMPLING.max_frames,
                num_frames=videos.get("num_frames"),
            ),
            has_explicit_max_pixels=bool(images.get("max_pixels")) or most != PUBLISHED_MAX_PIXELS,
            video_options=Options(
                # Only false is kept. transformers saves true by default, and obeying that would
                # drop frames from a list that the client has already sampled.
                do_sample_frames=False if videos.get("do_sample_frames") is False else None,
                **{key: videos.get(key) for key in VIDEO_KEYS},
            ),
        )

    def _frame_sides(self, video: VideoInfo, frames: int, pair_tokens: float) -> Sides:
        (width, height), options, token_side = video.size, self.video_options, self._token_side
        if sides := self._exact_sides(width, height, options, self.frame_budget):
            return sides
        if (grow := token_side / min(width, height)) > 1:
            width, height = int(width * grow), int(height * grow)
        pairs = math.ceil(frames / 2)
        least_total = options.shortest_edge or self.video_pixels[0]
        # qwen-vl-utils counts a pair's pixels once in total_pixels.
        total = options.longest_edge or 2 * (options.total_pixels or 0)
        most = min(
            (total or max(self.video_pixels[1], least_total)) / (2 * pairs),
            pair_tokens * token_side**2,
        )
        if (is_capped := options.cap_pixels_per_frame) is None:
            is_capped = not (options.longest_edge or options.max_pixels)
        if is_capped:
            most = min(most, (options.max_video_tokens or MAX_PAIR_TOKENS) * token_side**2)
        least = max(least_total / (2 * pairs), options.min_pixels or 0)
        most = min(max(most, options.min_pixels or 0), options.max_pixels or math.inf)
        if options.min_pixels or options.max_pixels:
            self._check_not_reduced(width, height, options, most, self.frame_budget)
        return self._fit(width, height, least, min(most, self._pixel_limit(self.frame_budget)))

    def _frames_layout(self, sides: Sides, video: VideoInfo, times: Sequence[float]) -> Layout:
        padded = [*times, times[-1]]
        means = [(padded[first] + padded[first + 1]) / 2 for first in range(0, len(times), 2)]
        markup = "".join(f"<{time:.1f} seconds>{VIDEO_MARKER}" for time in means)
        grids = (self._grid(sides),) * len(means)
        return Layout(self._size(sides), grids, markup, frames_per_view=2)
