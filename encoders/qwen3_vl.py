"""Qwen3-VL sees an image whole, at nearly its own size, and a clip as pairs of frames."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from PIL.Image import Image, Resampling

from vlm_server.encoders.geometry import Grid, Layout

MAX_ASPECT_RATIO = 200
LOW_DETAIL_PIXELS = 512 * 512
CLIP_PIXELS = (4096, 25_165_824)  # the least and the most, over all frames
MIN_FRAMES, MAX_FRAMES = 4, 768
PAIR_TOKENS = (40, 768)  # the least that a pair of frames is worth showing at, and the most
VIDEO_MARKER = "<|vision_start|><|video_pad|><|vision_end|>"


@dataclass(frozen=True)
class WholeImage:
    placeholders: ClassVar[tuple[str, ...]] = ("<|image_pad|>", "<|video_pad|>")
    markers: ClassVar[dict[str, str]] = {"image": placeholders[0], "video": VIDEO_MARKER}
    options: ClassVar[tuple[str, ...]] = ("min_pixels", "max_pixels", "fps", "num_frames")

    patch_size: int
    merge_size: int
    min_pixels: int
    max_pixels: int
    clip_pixels: tuple[int, int] = CLIP_PIXELS
    fps: float = 2
    num_frames: int | None = None
    max_patches: int = 1 << 30

    @classmethod
    def parse(
        cls, images: dict[str, Any], clips: dict[str, Any], patch_size: int, merge_size: int
    ) -> Self:
        """From the configs of the image processor and the video processor."""
        size = clips.get("size")
        return cls(
            patch_size,
            merge_size,
            # Despite their names, both edges are areas.
            min_pixels=images.get("min_pixels") or images["size"]["shortest_edge"],
            max_pixels=images.get("max_pixels") or images["size"]["longest_edge"],
            clip_pixels=(size["shortest_edge"], size["longest_edge"]) if size else CLIP_PIXELS,
        )

    @property
    def view_patches(self) -> tuple[int, int]:
        return 64 * self.merge_size**2, self.max_patches

    def configured(self, options: dict[str, Any], max_patches: int) -> Self:
        most = max(self.max_pixels, options.get("min_pixels", 0))
        return replace(replace(self, max_pixels=most), **options, max_patches=max_patches)

    def narrowed(self, options: dict[str, Any]) -> Self:
        if (least := options.get("min_pixels", 0)) > self.max_pixels:
            raise ValueError(f"min_pixels {least} is above the server's most, {self.max_pixels}")
        most = min(self.max_pixels, options.get("max_pixels", self.max_pixels))
        return replace(replace(self, **options), max_pixels=most)

    def low_detail(self) -> Self:
        return self.narrowed({"max_pixels": LOW_DETAIL_PIXELS})

    def layout(self, width: int, height: int) -> Layout:
        size, grid = self._fit(width, height, self.min_pixels, self.max_pixels)
        return Layout(size, (grid,), self.placeholders[0])

    def views(self, image: Image, layout: Layout) -> list[Image]:
        return [image.resize(layout.size, Resampling.BICUBIC)]

    def frames_wanted(self, seconds: float, tokens: int) -> int:
        wanted = self.num_frames or max(MIN_FRAMES, int(seconds * self.fps))
        return min(wanted, MAX_FRAMES, 2 * max(1, tokens // PAIR_TOKENS[0]))

    def clip_layout(self, width: int, height: int, times: Sequence[float], tokens: int) -> Layout:
        pairs, step = math.ceil(len(times) / 2), self.patch_size * self.merge_size
        if (grow := step / min(width, height)) > 1:
            width, height = int(width * grow), int(height * grow)
        least, most = (pixels / (2 * pairs) for pixels in self.clip_pixels)
        most = min(most, self.max_pixels, min(PAIR_TOKENS[1], tokens / pairs) * step**2)
        size, grid = self._fit(width, height, least, most)
        padded = [*times, times[-1]]
        means = ((padded[2 * pair] + padded[2 * pair + 1]) / 2 for pair in range(pairs))
        return Layout(
            size, (grid,) * pairs, "".join(f"<{t:.1f} seconds>{VIDEO_MARKER}" for t in means)
        )

    def clip_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        resized = (self.views(frame, layout)[0] for frame in frames)
        return ([first, next(resized, first)] for first in resized)

    def _fit(
        self, width: int, height: int, least: float, most: float
    ) -> tuple[tuple[int, int], Grid]:
        """A size of whole tokens, with an area near the picture's own and within the bounds."""
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"it is {width}x{height}, and the model takes no image with one side "
                f"more than {MAX_ASPECT_RATIO} times the other"
            )
        step = self.patch_size * self.merge_size
        most_tokens = self.max_patches // self.merge_size**2
        most = min(most, most_tokens * step**2)
        sides = [round(side / step) for side in (width, height)]
        if (area := math.prod(sides) * step**2) > most:
            shrink = math.sqrt(width * height / most)
            sides = [math.floor(side / shrink / step) for side in (width, height)]
        elif area < (least := min(least, most)):
            grow = math.sqrt(least / (width * height))
            sides = [math.ceil(side * grow / step) for side in (width, height)]
        sides = [max(1, side) for side in sides]
        while math.prod(sides) > most_tokens:  # rounding up can overshoot, and a bucket cannot
            sides[sides.index(max(sides))] -= 1
        across, down = sides
        grid = Grid(down * self.merge_size, across * self.merge_size, self.merge_size)
        return (across * step, down * step), grid
