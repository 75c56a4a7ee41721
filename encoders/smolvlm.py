"""SmolVLM sees an image as square tiles, and then once whole at a tile's size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from PIL.Image import Image, Resampling

from vlm_server.encoders.geometry import Grid, Layout

MAX_SIDE = 4096
FENCE = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tiles:
    placeholder: ClassVar[str] = "<image>"
    options: ClassVar[tuple[str, ...]] = ("do_image_splitting",)

    grid: Grid
    tile_side: int
    longest_side: int
    resample: Resampling
    do_image_splitting: bool

    @property
    def view_patches(self) -> tuple[int, int]:
        return self.grid.patches, self.grid.patches

    def configured(self, options: dict[str, Any], max_patches: int) -> Self:
        return replace(self, **options)

    def layout(self, width: int, height: int) -> Layout:
        tile = self.tile_side
        size = tile, tile
        if self.do_image_splitting:
            scaled = self._scaled(width, height)
            size = _with_long_side(scaled, self._whole_tiles(max(scaled)), self._whole_tiles)
        whole = f"{FENCE}<global-img>{self.placeholder}{FENCE}"
        if size == (tile, tile):
            return Layout(size, (self.grid,), whole)
        columns, rows = size[0] // tile, size[1] // tile
        lines = (
            "".join(f"{FENCE}<row_{r + 1}_col_{c + 1}>{self.placeholder}" for c in range(columns))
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
