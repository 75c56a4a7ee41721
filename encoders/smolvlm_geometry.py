"""SmolVLM's geometry: an image is square tiles, followed by the whole image at a tile's size."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from vlm_server.encoders.frame_sampling import FrameSampling, TokenBudget, VideoInfo
from vlm_server.encoders.geometry import Grid, Layout
from vlm_server.encoders.options import NO_OPTIONS, OPTION_KEYS, Options, for_kind, refuse
from vlm_server.encoders.smolvlm_video import SmolVLM2Sampling, video_prompt

MAX_SIDE = 4096
SAMPLING = FrameSampling(fps=1, min_frames=2, max_frames=64)
PLACEHOLDER = "<image>"
FAKE_TOKEN = "<fake_token_around_image>"
GLOBAL_VIEW = f"{FAKE_TOKEN}<global-img>{PLACEHOLDER}{FAKE_TOKEN}"
# Marks a video's place in the prompt. It is passed to the chat template as a text part.
# transformers uses "<video>", but that is not a special token, so a user's text could contain it,
# and the published chat templates do not write it.
VIDEO_MARKER = f"{FAKE_TOKEN}{PLACEHOLDER}{FAKE_TOKEN}"
UNSUPPORTED = (
    *("total_pixels", "resized_width", "shortest_edge"),
    *("cap_pixels_per_frame", "max_video_tokens"),
)


@dataclass(frozen=True)
class SmolVLMGeometry:
    placeholders: ClassVar[tuple[str, ...]] = (PLACEHOLDER,)
    options: ClassVar[tuple[str, ...]] = tuple({*OPTION_KEYS} - {"min_pixels", "max_pixels"})

    grid: Grid
    tile_side: int
    # The checkpoint's defaults. The server's options replace `longest_side` and
    # `do_image_splitting`, which then limit what a request may ask for.
    longest_side: int
    resample: Resampling
    do_image_splitting: bool
    frame_side: int  # a frame's longest side after the first resize
    video_resample: Resampling
    sampling: FrameSampling = SAMPLING
    has_video_prompt: bool = False  # true for SmolVLM2; the first SmolVLM gets frames as images
    image_options: Options = NO_OPTIONS
    video_options: Options = NO_OPTIONS

    @classmethod
    def parse(
        cls, images: dict[str, Any], videos: dict[str, Any], chat_template: str, grid: Grid
    ) -> Self:
        """Builds it from the configs of the image processor and the video processor."""
        has_video_prompt = bool(
            videos
            or "video_sampling" in images
            or "<video>" in chat_template
            or images.get("processor_class") == "SmolVLMProcessor"
            or images.get("image_processor_type", "").startswith("SmolVLM")
        )
        videos = videos or images  # the published checkpoints have one config for both
        older = videos.get("video_sampling") or {}
        sampling = SmolVLM2Sampling(
            fps=older.get("fps") or videos.get("fps") or SAMPLING.fps,
            min_frames=1,
            # For this processor, num_frames is an upper bound.
            max_frames=older.get("max_frames") or videos.get("num_frames") or SAMPLING.max_frames,
        )
        frame_size = videos.get("size") or older.get("video_size") or images["size"]
        return cls(
            grid,
            tile_side=images["max_image_size"]["longest_edge"],
            longest_side=images["size"]["longest_edge"],
            resample=Resampling(images.get("resample", Resampling.LANCZOS)),
            do_image_splitting=images.get("do_image_splitting", True),
            frame_side=frame_size["longest_edge"],
            video_resample=Resampling(videos.get("resample", Resampling.LANCZOS)),
            sampling=sampling if has_video_prompt else SAMPLING,
            has_video_prompt=has_video_prompt,
        )

    @property
    def markers(self) -> dict[str, str]:
        return {"image": PLACEHOLDER} | ({"video": VIDEO_MARKER} if self.has_video_prompt else {})

    @property
    def view_patch_range(self) -> tuple[int, int]:
        return self.grid.patches, self.grid.patches

    def requested_patches(self, options: dict[str, Any]) -> int:
        return 0

    def with_server_options(self, options: dict[str, Any], max_patches: int) -> Self:
        updated = self._with_options(options)
        side = updated.image_options.longest_edge or self.longest_side
        return replace(updated, longest_side=side, do_image_splitting=updated._splits)

    def with_request_options(self, options: dict[str, Any]) -> Self:
        updated = self._with_options(options)
        if updated._splits and not self.do_image_splitting:
            raise ValueError("do_image_splitting is off on this server")
        return updated

    def low_detail(self) -> Self:
        whole = self.image_options.updated({"do_image_splitting": False})
        return replace(self, image_options=whole)

    def layout(self, width: int, height: int) -> Layout:
        tile, options = self.tile_side, self.image_options
        first = _first_size(width, height, options, self.longest_side)
        size = tile, tile
        if self._splits:
            size = _with_long_side(first, self._whole_tiles(max(first)), self._whole_tiles)
        if max(size) > (most := self._whole_tiles(self.longest_side)):
            name = "do_resize: false" if options.do_resize is False else "size"
            raise ValueError(
                f"with {name} it has {max(size)} pixels on a side, and the server's budget is "
                f"{most}; size in --mm-processor-kwargs raises that"
            )
        if size == (tile, tile):
            return Layout(size, (self.grid,), GLOBAL_VIEW, first)
        columns, rows = size[0] // tile, size[1] // tile
        lines = (
            "".join(f"{FAKE_TOKEN}<row_{r + 1}_col_{c + 1}>{PLACEHOLDER}" for c in range(columns))
            for r in range(rows)
        )
        markup = "\n".join([*lines, "", GLOBAL_VIEW])
        return Layout(size, (self.grid,) * (rows * columns + 1), markup, first)

    def views(self, image: Image, layout: Layout) -> list[Image]:
        image = _resized(image, layout, self.resample)
        if len(layout.grids) == 1:
            return [image]
        tile = self.tile_side
        tiles = [
            image.crop((left, top, left + tile, top + tile))
            for top in range(0, image.height, tile)
            for left in range(0, image.width, tile)
        ]
        return [*tiles, image.resize((tile, tile), self.resample)]

    def frames_wanted(self, video: VideoInfo, budget: TokenBudget) -> int:
        return self.sampling.count(video, self.video_options, budget, self.grid.tokens)

    def video_layout(self, video: VideoInfo, times: Sequence[float], budget: TokenBudget) -> Layout:
        first = _first_size(*video.size, self.video_options, self.frame_side)
        size, grids = (self.tile_side,) * 2, (self.grid,) * len(times)
        if not self.has_video_prompt:
            return Layout(size, grids, GLOBAL_VIEW * len(times), first)
        return Layout(size, grids, video_prompt(GLOBAL_VIEW, times, video.seconds), first, True)

    def video_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        return ([_resized(frame, layout, self.video_resample)] for frame in frames)

    def token_positions(self, layout: Layout) -> Iterable[tuple[int, NDArray[np.int32]]]:
        """SmolVLM numbers its image tokens like text."""
        return ()

    @property
    def _splits(self) -> bool:
        given = self.image_options.do_image_splitting
        return self.do_image_splitting if given is None else given

    def _with_options(self, options: dict[str, Any]) -> Self:
        if not options:
            return self
        image, video = for_kind(options, "images_kwargs"), for_kind(options, "videos_kwargs")
        for given in image, video:
            refuse(given, *UNSUPPORTED)
            if given.get("longest_edge", 0) > MAX_SIDE:
                raise ValueError(f"size.longest_edge is above the model's limit, {MAX_SIDE}")
            tile = {"longest_edge": self.tile_side}
            if given.pop("max_image_size", tile) != tile:
                raise ValueError(f"max_image_size is not supported, except for the model's {tile}")
        return replace(
            self,
            image_options=self.image_options.updated(image),
            video_options=self.video_options.updated(video),
        )

    def _whole_tiles(self, side: int) -> int:
        return math.ceil(side / self.tile_side) * self.tile_side


def _first_size(width: int, height: int, options: Options, default_side: int) -> tuple[int, int]:
    if options.do_resize is False:
        return width, height
    side = options.longest_edge or default_side
    size = _with_long_side((width, height), side, lambda short: short + short % 2)
    return _with_long_side(size, MAX_SIDE, int) if max(size) > MAX_SIDE else size


def _resized(image: Image, layout: Layout, resample: Resampling) -> Image:
    # The model was trained on two resizes in a row. A single resize would give other pixels.
    return image.resize(layout.first_size or image.size, resample).resize(layout.size, resample)


def _with_long_side(
    size: tuple[int, int], long_side: int, round_short_side: Callable[[int], int]
) -> tuple[int, int]:
    aspect = size[0] / size[1]
    if aspect >= 1:
        return long_side, max(1, round_short_side(int(long_side / aspect)))
    return max(1, round_short_side(int(long_side * aspect))), long_side
