"""Qwen3-VL sees an image whole, at nearly its own size."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from PIL.Image import Image, Resampling

from vlm_server.encoders.geometry import Grid, Layout

MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class WholeImage:
    placeholder: ClassVar[str] = "<|image_pad|>"
    options: ClassVar[tuple[str, ...]] = ("min_pixels", "max_pixels")

    patch_size: int
    merge_size: int
    min_pixels: int
    max_pixels: int
    max_patches: int = 1 << 30

    @property
    def view_patches(self) -> tuple[int, int]:
        return 64 * self.merge_size**2, self.max_patches

    def configured(self, options: dict[str, Any], max_patches: int) -> Self:
        return replace(self, **options, max_patches=max_patches)

    def layout(self, width: int, height: int) -> Layout:
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"it is {width}x{height}, and the model takes no image with one side "
                f"more than {MAX_ASPECT_RATIO} times the other"
            )
        across, down = self._tokens_per_side(width, height)
        grid = Grid(down * self.merge_size, across * self.merge_size, self.merge_size)
        size = grid.columns * self.patch_size, grid.rows * self.patch_size
        return Layout(size, (grid,), self.placeholder)

    def views(self, image: Image, layout: Layout) -> list[Image]:
        return [image.resize(layout.size, Resampling.BICUBIC)]

    def _tokens_per_side(self, width: int, height: int) -> tuple[int, int]:
        step = self.patch_size * self.merge_size
        most_tokens = self.max_patches // self.merge_size**2
        low, high = (
            min(area, most_tokens * step**2) for area in (self.min_pixels, self.max_pixels)
        )
        sides = [round(side / step) for side in (width, height)]
        if (area := math.prod(sides) * step**2) > high:
            shrink = math.sqrt(width * height / high)
            sides = [max(1, math.floor(side / shrink / step)) for side in (width, height)]
        elif area < low:
            grow = math.sqrt(low / (width * height))
            sides = [math.ceil(side * grow / step) for side in (width, height)]
        while math.prod(sides) > most_tokens:  # rounding up can overshoot, and a bucket cannot
            sides[sides.index(max(sides))] -= 1
        return sides[0], sides[1]
