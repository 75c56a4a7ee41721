"""Gemma 4's geometry: every image or frame is one view, scaled to fill a budget of tokens."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from vlm_server.encoders.frame_sampling import (
    MAX_SAMPLED_FRAMES,
    FrameSampling,
    PeriodSampling,
    TokenBudget,
    VideoInfo,
)
from vlm_server.encoders.geometry import Grid, Layout
from vlm_server.encoders.options import NO_OPTIONS, OPTION_KEYS, Options, for_kind, refuse

SOFT_TOKENS = 70, 140, 280, 560, 1120  # the values that `max_soft_tokens` may have
IMAGE_TOKENS, FRAME_TOKENS, NUM_FRAMES = 280, 70, 32  # the defaults of transformers' processors
LIST_FPS = 24  # the rate that transformers assumes for frames that come without one
IMAGE, VIDEO = "<|image|>", "<|video|>"
BEGIN, END = "<|image>", "<image|>"
UNSUPPORTED = (
    *("total_pixels", "resized_width", "shortest_edge", "longest_edge", "max_image_size"),
    *("cap_pixels_per_frame", "max_video_tokens"),
)


@dataclass(frozen=True)
class Gemma4Geometry:
    placeholders: ClassVar[tuple[str, ...]] = (IMAGE, VIDEO)
    markers: ClassVar[dict[str, str]] = {"image": IMAGE, "video": VIDEO}
    options: ClassVar[tuple[str, ...]] = tuple(
        {*OPTION_KEYS, "max_soft_tokens"} - {"min_pixels", "max_pixels", "do_image_splitting"}
    )

    patch_size: int
    merge_size: int
    max_side_patches: int  # the position table's length
    # The checkpoint's defaults.
    image_tokens: int
    frame_tokens: int
    sampling: FrameSampling
    max_tokens: int = SOFT_TOKENS[-1]  # the largest `max_soft_tokens` that a request may ask for
    image_options: Options = NO_OPTIONS
    video_options: Options = NO_OPTIONS

    @classmethod
    def parse(
        cls,
        images: dict[str, Any],
        videos: dict[str, Any],
        patch_size: int,
        merge_size: int,
        max_side_patches: int,
    ) -> Self:
        """Builds it from the configs of the image processor and the video processor."""
        fps, num_frames = videos.get("fps"), videos.get("num_frames", NUM_FRAMES)
        return cls(
            patch_size,
            merge_size,
            max_side_patches,
            image_tokens=_checked(images.get("max_soft_tokens", IMAGE_TOKENS)),
            frame_tokens=_checked(videos.get("max_soft_tokens", FRAME_TOKENS)),
            sampling=PeriodSampling(
                fps=fps or LIST_FPS,
                min_frames=1,
                max_frames=MAX_SAMPLED_FRAMES,
                # With neither a count nor a rate, every frame is shown.
                num_frames=num_frames or (None if fps else MAX_SAMPLED_FRAMES),
            ),
            # Only false is kept. transformers saves true by default, and obeying that would drop
            # frames from a list that the client has already sampled.
            video_options=Options(
                do_sample_frames=False if videos.get("do_sample_frames") is False else None
            ),
        )

    @property
    def view_patch_range(self) -> tuple[int, int]:
        """Each budget is twice the one before, so buckets that double fit them all exactly."""
        return SOFT_TOKENS[0] * self.merge_size**2, self.max_tokens * self.merge_size**2

    def requested_patches(self, options: dict[str, Any]) -> int:
        return self._with_options(options)._largest_budget * self.merge_size**2

    def with_server_options(self, options: dict[str, Any], max_patches: int) -> Self:
        updated, max_tokens = self._with_options(options), max_patches // self.merge_size**2
        if (budget := updated._largest_budget) > max_tokens:
            raise ValueError(
                f"max_soft_tokens is {budget}, which makes {budget * self.merge_size**2} patches. "
                f"--max-image-patches, --vision-buckets and --max-model-len allow an image "
                f"{max_patches} patches: raise the one that is too low, or lower max_soft_tokens"
            )
        if updated.image_options.max_soft_tokens:
            return replace(updated, max_tokens=budget)
        return replace(updated, max_tokens=max(n for n in SOFT_TOKENS if n <= max_tokens))

    def with_request_options(self, options: dict[str, Any]) -> Self:
        updated = self._with_options(options)
        if (budget := updated._largest_budget) > self.max_tokens:
            raise ValueError(
                f"max_soft_tokens {budget} is above the server's limit, {self.max_tokens}; "
                "max_soft_tokens in --mm-processor-kwargs raises that, if the server's "
                "--max-image-patches and --max-num-batched-tokens allow it"
            )
        return updated

    def low_detail(self) -> Self:
        return self._with_options({"max_soft_tokens": SOFT_TOKENS[0], "do_resize": True})

    def layout(self, width: int, height: int) -> Layout:
        grid = self._grid(width, height, self.image_options, self._image_budget)
        fills_budget = self.image_options.do_resize is not False
        return Layout(self._size(grid), (grid,), BEGIN + IMAGE + END, fills_budget=fills_budget)

    def views(self, image: Image, layout: Layout) -> list[Image]:
        return [image.resize(layout.size, Resampling.BICUBIC)]

    def frames_wanted(self, video: VideoInfo, budget: TokenBudget) -> int:
        return self.sampling.count(
            video, self.video_options, budget, self._frame_grid(video).tokens
        )

    def video_layout(self, video: VideoInfo, times: Sequence[float], budget: TokenBudget) -> Layout:
        grid, clocks = self._frame_grid(video), (divmod(int(time), 60) for time in times)
        markup = " ".join(f"{m:02}:{s:02} {BEGIN}{VIDEO}{END}" for m, s in clocks)
        return Layout(self._size(grid), (grid,) * len(times), markup)

    def video_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        return (self.views(frame, layout) for frame in frames)

    def token_positions(self, layout: Layout) -> Iterable[tuple[int, NDArray[np.int32]]]:
        """Gemma 4 numbers its image tokens like text."""
        return ()

    @property
    def _image_budget(self) -> int:
        return self.image_options.max_soft_tokens or self.image_tokens

    @property
    def _frame_budget(self) -> int:
        return self.video_options.max_soft_tokens or self.frame_tokens

    @property
    def _largest_budget(self) -> int:
        return max(self._image_budget, self._frame_budget)

    def _with_options(self, options: dict[str, Any]) -> Self:
        if not options:
            return self
        image, video = for_kind(options, "images_kwargs"), for_kind(options, "videos_kwargs")
        for given in image, video:
            refuse(given, *UNSUPPORTED)
            if "max_soft_tokens" in given:
                _checked(given["max_soft_tokens"])
        return replace(
            self,
            image_options=self.image_options.updated(image),
            video_options=self.video_options.updated(video),
        )

    def _frame_grid(self, video: VideoInfo) -> Grid:
        return self._grid(*video.size, self.video_options, self._frame_budget)

    def _grid(self, width: int, height: int, options: Options, budget: int) -> Grid:
        token_side = self.patch_size * self.merge_size
        sides = _kept_sides if options.do_resize is False else _scaled_sides
        across, down = sides(width, height, token_side, budget)
        grid = Grid(down * self.merge_size, across * self.merge_size, self.merge_size)
        if (longest := max(grid.rows, grid.columns)) > self.max_side_patches:
            raise ValueError(
                f"it is {width}x{height}, which makes {longest} patches on a side, and the model "
                f"has positions for {self.max_side_patches}"
            )
        return grid

    def _size(self, grid: Grid) -> tuple[int, int]:
        return grid.columns * self.patch_size, grid.rows * self.patch_size


def _scaled_sides(width: int, height: int, token_side: int, budget: int) -> tuple[int, int]:
    """Scales an image to the budget's area, and rounds each side down to whole tokens."""
    # The order of these operations decides a side that is a whole number of tokens before rounding.
    factor = math.sqrt(budget * token_side**2 / (width * height))
    across, down = (math.floor(factor * side / token_side) for side in (width, height))
    if not down:  # it is less than a token thick, so it is squeezed into one row of tokens
        return budget, 1
    return (across, down) if across else (1, budget)


def _kept_sides(width: int, height: int, token_side: int, budget: int) -> tuple[int, int]:
    if width % token_side or height % token_side:
        raise ValueError(
            f"it is {width}x{height}, and do_resize: false needs multiples of {token_side}"
        )
    across, down = width // token_side, height // token_side
    if across * down > budget:
        raise ValueError(
            f"with do_resize: false it has {across * down} tokens, and max_soft_tokens is {budget}"
        )
    return across, down


def _checked(budget: int) -> int:
    if budget not in SOFT_TOKENS:
        listed = ", ".join(map(str, SOFT_TOKENS))
        raise ValueError(f"max_soft_tokens is {budget!r}, and must be one of {listed}")
    return budget
