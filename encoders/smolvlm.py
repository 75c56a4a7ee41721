"""SmolVLM sees an image as square tiles, and then once whole at a tile's size."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from PIL.Image import Image, Resampling

from vlm_server.encoders.geometry import Grid, Layout

MAX_SIDE = 4096
MAX_FRAMES = 64
PLACEHOLDER = "<image>"
FENCE = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tiles:
    placeholders: ClassVar[tuple[str, ...]] = (PLACEHOLDER,)
    markers: ClassVar[dict[str, str]] = {"image": PLACEHOLDER}  # a clip is shown as images
    options: ClassVar[tuple[str, ...]] = ("do_image_splitting", "fps", "num_frames")

    grid: Grid
    tile_side: int
    longest_side: int
    resample: Resampling
    do_image_splitting: bool
    fps: float = 1
    num_frames: int | None = None

    @classmethod
    def parse(
        cls, images: dict[str, Any], clips: dict[str, Any], chat_template: str, grid: Grid
    ) -> Self:
        """From the configs of the image processor and the video processor."""
        return cls(
            grid,
            tile_side=images["max_image_size"]["longest_edge"],
            longest_side=images["size"]["longest_edge"],
            resample=Resampling(images.get("resample", Resampling.LANCZOS)),
            do_image_splitting=images.get("do_image_splitting", True),
        )

    @property
    def view_patches(self) -> tuple[int, int]:
        return self.grid.patches, self.grid.patches

    def configured(self, options: dict[str, Any], max_patches: int) -> Self:
        return replace(self, **options)

    def narrowed(self, options: dict[str, Any]) -> Self:
        if options.get("do_image_splitting") and not self.do_image_splitting:
            raise ValueError("do_image_splitting is off on this server")
        return replace(self, **options)

    def low_detail(self) -> Self:
        return replace(self, do_image_splitting=False)

    def layout(self, width: int, height: int) -> Layout:
        tile = self.tile_side
        size = tile, tile
        if self.do_image_splitting:
            scaled = self._scaled(width, height)
            size = _with_long_side(scaled, self._whole_tiles(max(scaled)), self._whole_tiles)
        whole = f"{FENCE}<global-img>{PLACEHOLDER}{FENCE}"
        if size == (tile, tile):
            return Layout(size, (self.grid,), whole)
        columns, rows = size[0] // tile, size[1] // tile
        lines = (
            "".join(f"{FENCE}<row_{r + 1}_col_{c + 1}>{PLACEHOLDER}" for c in range(columns))
            for r in range(rows)
        )
        return Layout(size, (self.grid,) * (rows * columns + 1), "\n".join([*lines, "", whole]))

    def views(self, image: Image, layout: Layout) -> list[Image]:
        # The model was trained on two resizes in a row; one would give other pixels.
        image = image.resize(self._scaled(*image.size), self.resample)
        image = image.resize(layout.size, self.resample)
        if len(layout.grids) == 1:
            return [image]
        tile = self.tile_side
        tiles = [
            image.crop((left, top, left + tile, top + tile))
            for top in range(0, image.height, tile)
            for left in range(0, image.width, tile)
        ]
        return [*tiles, image.resize((tile, tile), self.resample)]

    def frames_wanted(self, seconds: float, tokens: int) -> int:
        wanted = self.num_frames or max(2, int(seconds * self.fps))
        return min(wanted, MAX_FRAMES, max(1, tokens // self.grid.tokens))

    def clip_layout(self, width: int, height: int, times: Sequence[float], tokens: int) -> Layout:
        frame = self.low_detail().layout(width, height)
        return Layout(frame.size, frame.grids * len(times), frame.markup * len(times))

    def clip_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        return (self.views(frame, replace(layout, grids=(self.grid,))) for frame in frames)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        size = _with_long_side((width, height), self.longest_side, lambda side: side + side % 2)
        return _with_long_side(size, MAX_SIDE, int) if max(size) > MAX_SIDE else size

    def _whole_tiles(self, side: int) -> int:
        return math.ceil(side / self.tile_side) * self.tile_side


def _with_long_side(
    size: tuple[int, int], long_side: int, round_short_side: Callable[[int], int]
) -> tuple[int, int]:
    aspect = size[0] / size[1]
    if aspect >= 1:
        return long_side, max(1, round_short_side(int(long_side / aspect)))
    return max(1, round_short_side(int(long_side * aspect))), long_side
