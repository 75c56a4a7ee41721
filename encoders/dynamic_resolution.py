"""The geometry that the Qwen-VL families share.

An image is one view, at nearly its own size. A video is one view for each pair of frames.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from vlm_server.encoders.frame_sampling import FrameSampling, TokenBudget, VideoInfo
from vlm_server.encoders.geometry import Grid, Layout
from vlm_server.encoders.options import NO_OPTIONS, OPTION_KEYS, Options, for_kind, refuse
from vlm_server.text_decoder.positions import grid_positions

MAX_ASPECT_RATIO = 200
LOW_DETAIL_PIXELS = 512 * 512
MIN_PAIR_TOKENS = 40  # a long video gets fewer frames, rather than pairs smaller than this
SAMPLING = FrameSampling(fps=2, min_frames=4, max_frames=768)
IMAGE_PAD, VIDEO_PAD = "<|image_pad|>", "<|video_pad|>"

Sides = tuple[int, int]  # tokens across and down


@dataclass(frozen=True)
class DynamicResolution(ABC):
    """A `Geometry` that leaves a video's frame size and markup to the family's subclass."""

    placeholders: ClassVar[tuple[str, ...]] = (IMAGE_PAD, VIDEO_PAD)
    markers: ClassVar[dict[str, str]]
    options: ClassVar[tuple[str, ...]] = tuple({*OPTION_KEYS} - {"do_image_splitting"})

    patch_size: int
    merge_size: int
    # The checkpoint's defaults.
    min_pixels: int
    max_pixels: int
    sampling: FrameSampling = SAMPLING
    has_explicit_max_pixels: bool = False  # if true, the largest bucket grows to hold `max_pixels`
    # The server's budget for an image and for a frame.
    max_patches: int = 1 << 30
    image_budget: float = math.inf
    frame_budget: float = math.inf
    image_options: Options = NO_OPTIONS
    video_options: Options = NO_OPTIONS

    @abstractmethod
    def _frame_sides(self, video: VideoInfo, frames: int, pair_tokens: float) -> Sides:
        """Returns the size of a video's frames, if a pair may take `pair_tokens` by default."""

    @abstractmethod
    def _frames_layout(self, sides: Sides, video: VideoInfo, times: Sequence[float]) -> Layout:
        """Lays out frames of this size, with the text that the family puts around them."""

    @property
    def view_patch_range(self) -> tuple[int, int]:
        return 64 * self.merge_size**2, self.max_patches

    def requested_patches(self, options: dict[str, Any]) -> int:
        updated = self._with_options(options)
        image, video = updated.image_options, updated.video_options
        most = image.max_pixels or self.max_pixels * self.has_explicit_max_pixels
        pixels = max(most, image.min_pixels or 0, video.max_pixels or 0)
        return pixels // self._token_side**2 * self.merge_size**2

    def with_server_options(self, options: dict[str, Any], max_patches: int) -> Self:
        updated = self._with_options(options)
        image, video = updated.image_options, updated.video_options
        asked = max(image.max_pixels or 0, image.min_pixels or 0, video.max_pixels or 0)
        if (patches := asked // self._token_side**2 * self.merge_size**2) > max_patches:
            name = "min_pixels" if asked == image.min_pixels else "max_pixels"
            raise ValueError(
                f"{name} {asked} makes {patches} patches, or {patches // self.merge_size**2} "
                f"tokens. --max-image-patches, --vision-buckets and --max-model-len allow an "
                f"image {max_patches} patches: raise the one that is too low, or lower {name}. "
                "`size` sets it too, unless it is inside videos_kwargs"
            )
        return replace(
            updated,
            max_patches=max_patches,
            image_budget=image.max_pixels or math.inf,
            frame_budget=video.max_pixels or math.inf,
        )

    def with_request_options(self, options: dict[str, Any]) -> Self:
        most = self._pixel_limit(self.image_budget)
        least = options.get("min_pixels", 0)
        if least // self._token_side**2 > most // self._token_side**2:
            raise ValueError(f"min_pixels {least} is above the server's limit of {most}")
        return self._with_options(options)

    def low_detail(self) -> Self:
        def capped(options: Options, default: float, budget: float) -> Options:
            most = min(LOW_DETAIL_PIXELS, options.max_pixels or default, self._pixel_limit(budget))
            return options.updated({"max_pixels": int(most)})

        return replace(
            self,
            image_options=capped(self.image_options, self.max_pixels, self.image_budget),
            video_options=capped(self.video_options, self._max_frame_pixels, self.frame_budget),
        )

    def layout(self, width: int, height: int) -> Layout:
        options = self.image_options
        if not (sides := self._exact_sides(width, height, options, self.image_budget)):
            least = options.min_pixels or self.min_pixels
            most = options.max_pixels or max(self.max_pixels, least)
            sides = self._fit(width, height, least, min(most, self._pixel_limit(self.image_budget)))
            if options.min_pixels or options.max_pixels:
                self._check_not_reduced(width, height, options, most, self.image_budget)
        return Layout(self._size(sides), (self._grid(sides),), IMAGE_PAD)

    def views(self, image: Image, layout: Layout) -> list[Image]:
        return [image.resize(layout.size, Resampling.BICUBIC)]

    def frames_wanted(self, video: VideoInfo, budget: TokenBudget) -> int:
        pair_tokens = min(MIN_PAIR_TOKENS, math.prod(self._frame_sides(video, 2, math.inf)))
        whole_pairs = (max(1, tokens // pair_tokens) * pair_tokens for tokens in budget)
        return self.sampling.count(
            video, self.video_options, TokenBudget(*whole_pairs), pair_tokens / 2
        )

    def video_layout(self, video: VideoInfo, times: Sequence[float], budget: TokenBudget) -> Layout:
        options, pairs = self.video_options, math.ceil(len(times) / 2)
        explicit = {
            "do_resize: false": options.do_resize is False,
            "resized_width": options.resized_width,
            "size": options.longest_edge,
            "total_pixels": options.total_pixels,
            "min_pixels": options.min_pixels,
        }
        # An explicit budget for the whole video replaces its default fraction of the context.
        has_total = options.longest_edge or options.total_pixels
        pair_tokens = math.inf if has_total else max(MIN_PAIR_TOKENS, budget.default / pairs)
        sides = self._frame_sides(video, len(times), pair_tokens)
        name = next((name for name, given in explicit.items() if given), None)
        if name and (tokens := pairs * math.prod(sides)) > budget.limit:
            raise ValueError(
                f"with {name}, its {len(times)} frames take {tokens} tokens, and its share of "
                f"--max-model-len is {budget.limit}"
            )
        return self._frames_layout(sides, video, times)

    def video_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        resized = (self.views(frame, layout)[0] for frame in frames)
        return ([first, next(resized, first)] for first in resized)

    def token_positions(self, layout: Layout) -> Iterable[tuple[int, NDArray[np.int32]]]:
        """Yields each view's M-RoPE positions, which number its tokens by row and column."""
        return enumerate(grid_positions([0], *grid.merged) for grid in layout.grids)

    @property
    def _max_frame_pixels(self) -> float:
        """The checkpoint's bound on one frame's area, if it has one."""
        return math.inf

    @property
    def _token_side(self) -> int:
        """A token's side, in pixels."""
        return self.patch_size * self.merge_size

    def _with_options(self, options: dict[str, Any]) -> Self:
        if not options:
            return self
        image = edges_as_pixel_bounds(for_kind(options, "images_kwargs"))
        video = self._read_video_options(options)
        refuse(image | video, "max_image_size")
        return replace(
            self,
            image_options=self.image_options.updated(image),
            video_options=self.video_options.updated(video),
        )

    def _read_video_options(self, options: dict[str, Any]) -> dict[str, Any]:
        return for_kind(options, "videos_kwargs")

    def _pixel_limit(self, budget: float) -> int:
        return int(min(budget, self.max_patches // self.merge_size**2 * self._token_side**2))

    def _exact_sides(
        self, width: int, height: int, options: Options, budget: float
    ) -> Sides | None:
        """Returns the size in tokens if the options fix it, and otherwise None."""
        token_side = self._token_side
        if options.resized_width and options.resized_height:
            name, width, height = "resized_width", options.resized_width, options.resized_height
        elif options.do_resize is not False:
            return None
        elif width % token_side or height % token_side:
            raise ValueError(
                f"it is {width}x{height}, and do_resize: false needs multiples of {token_side}"
            )
        else:
            name = "do_resize: false"
        _check_aspect_ratio(width, height)
        sides = max(1, round(width / token_side)), max(1, round(height / token_side))
        if (pixels := math.prod(sides) * token_side**2) > self._pixel_limit(budget):
            raise self._over_budget(name, pixels, budget)
        return sides

    def _check_not_reduced(
        self, width: int, height: int, options: Options, most: float, budget: float
    ) -> None:
        """Refuses an image that the server's budget would make smaller than the options ask."""
        token, limit = self._token_side**2, self._pixel_limit(budget)
        if (options.min_pixels or 0) // token > limit // token:
            raise self._over_budget("min_pixels (or size)", options.min_pixels or 0, budget)
        if (options.max_pixels or 0) > limit and most > limit:
            pixels = math.prod(self._smart_resize(width, height, 0, most)) * token
            if pixels > limit:
                raise self._over_budget("max_pixels (or size)", pixels, budget)

    def _over_budget(self, name: str, pixels: int, budget: float) -> ValueError:
        most = self._pixel_limit(budget)
        flags = "--max-image-patches and --max-model-len"
        flags = "max_pixels in --mm-processor-kwargs" if most == budget else flags
        return ValueError(
            f"with {name} it has {pixels} pixels, and the server's budget is {most}, set by {flags}"
        )

    def _fit(self, width: int, height: int, least: float, most: float) -> Sides:
        _check_aspect_ratio(width, height)
        sides = list(self._smart_resize(width, height, least, most))
        while math.prod(sides) * self.merge_size**2 > self.max_patches:
            sides[sides.index(max(sides))] -= 1  # rounding up must not exceed the largest bucket
        return sides[0], sides[1]

    def _smart_resize(self, width: int, height: int, least: float, most: float) -> Sides:
        """Rounds an image's size to whole tokens, scaled to between `least` and `most` pixels."""
        token_side = self._token_side
        sides = [round(side / token_side) for side in (width, height)]
        if (area := math.prod(sides) * token_side**2) > most:
            shrink = math.sqrt(width * height / most)
            sides = [math.floor(side / shrink / token_side) for side in (width, height)]
        elif area < (least := min(least, most)):
            grow = math.sqrt(least / (width * height))
            sides = [math.ceil(side * grow / token_side) for side in (width, height)]
        return max(1, sides[0]), max(1, sides[1])

    def _size(self, sides: Sides) -> tuple[int, int]:
        return sides[0] * self._token_side, sides[1] * self._token_side

    def _grid(self, sides: Sides) -> Grid:
        return Grid(sides[1] * self.merge_size, sides[0] * self.merge_size, self.merge_size)


def edges_as_pixel_bounds(given: dict[str, Any]) -> dict[str, Any]:
    """Renames the keys of `size` to `min_pixels` and `max_pixels`, unless those are given too."""
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    bounds = {name: given[edge] for edge, name in names.items() if edge in given}
    return bounds | {key: value for key, value in given.items() if key not in names}


def _check_aspect_ratio(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"it is {width}x{height}, and the model takes no image with one side "
            f"more than {MAX_ASPECT_RATIO} times the other"
        )
