"""Qwen3-VL's geometry: an image is one view near its own size, and a video is pairs of frames."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from PIL.Image import Image, Resampling

from vlm_server.encoders.geometry import Grid, Layout
from vlm_server.encoders.options import NO_OPTIONS, OPTION_KEYS, Options, for_kind, refuse
from vlm_server.encoders.sampling import ClipInfo, Sampling, TokenBudget

MAX_ASPECT_RATIO = 200
LOW_DETAIL_PIXELS = 512 * 512
CLIP_PIXELS = (4096, 25_165_824)  # the default minimum and maximum, summed over all frames
SAMPLING = Sampling(fps=2, min_frames=4, max_frames=768)
PAIR_TOKENS = (40, 768)  # the fewest useful tokens for a pair of frames, and the default cap
VIDEO_MARKER = "<|vision_start|><|video_pad|><|vision_end|>"
# A checkpoint's values for these keys mean the same as a user's.
CLIP_KEYS = "cap_pixels_per_frame", "max_video_tokens"

Sides = tuple[int, int]  # tokens across and down


@dataclass(frozen=True)
class Qwen3VLGeometry:
    placeholders: ClassVar[tuple[str, ...]] = ("<|image_pad|>", "<|video_pad|>")
    markers: ClassVar[dict[str, str]] = {"image": placeholders[0], "video": VIDEO_MARKER}
    options: ClassVar[tuple[str, ...]] = tuple({*OPTION_KEYS} - {"do_image_splitting"})

    patch_size: int
    merge_size: int
    # The checkpoint's defaults.
    min_pixels: int
    max_pixels: int
    clip_pixels: tuple[int, int] = CLIP_PIXELS
    sampling: Sampling = SAMPLING
    has_explicit_max_pixels: bool = (
        False  # whether the checkpoint asks for its max_pixels explicitly
    )
    # The server's budget for an image and for a frame.
    max_patches: int = 1 << 30
    image_budget: float = math.inf
    frame_budget: float = math.inf
    image_options: Options = NO_OPTIONS
    clip_options: Options = NO_OPTIONS

    @classmethod
    def parse(
        cls, images: dict[str, Any], clips: dict[str, Any], patch_size: int, merge_size: int
    ) -> Self:
        """Builds it from the configs of the image processor and the video processor."""
        size = clips.get("size")
        return cls(
            patch_size,
            merge_size,
            # Despite their names, shortest_edge and longest_edge are areas in pixels.
            min_pixels=images.get("min_pixels") or images["size"]["shortest_edge"],
            max_pixels=images.get("max_pixels") or images["size"]["longest_edge"],
            clip_pixels=(size["shortest_edge"], size["longest_edge"]) if size else CLIP_PIXELS,
            sampling=Sampling(
                fps=clips.get("fps", SAMPLING.fps) or 1e6,  # null means every frame
                min_frames=clips.get("min_frames") or SAMPLING.min_frames,
                max_frames=clips.get("max_frames") or SAMPLING.max_frames,
                num_frames=clips.get("num_frames"),
            ),
            has_explicit_max_pixels=bool(images.get("max_pixels")),
            clip_options=Options(
                # transformers saves its default of true, which must not thin out a list of frames.
                do_sample_frames=False if clips.get("do_sample_frames") is False else None,
                **{key: clips.get(key) for key in CLIP_KEYS},
            ),
        )

    @property
    def view_patch_range(self) -> tuple[int, int]:
        return 64 * self.merge_size**2, self.max_patches

    def requested_patches(self, options: dict[str, Any]) -> int:
        updated = self._with_options(options)
        image, clip = updated.image_options, updated.clip_options
        most = image.max_pixels or self.max_pixels * self.has_explicit_max_pixels
        pixels = max(most, image.min_pixels or 0, clip.max_pixels or 0)
        return pixels // self._token_side**2 * self.merge_size**2

    def with_server_options(self, options: dict[str, Any], max_patches: int) -> Self:
        updated = self._with_options(options)
        image, clip = updated.image_options, updated.clip_options
        asked = max(image.max_pixels or 0, image.min_pixels or 0, clip.max_pixels or 0)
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
            frame_budget=clip.max_pixels or math.inf,
        )

    def with_request_options(self, options: dict[str, Any]) -> Self:
        most = self._pixel_limit(self.image_budget)
        least = options.get("min_pixels", 0)
        if least // self._token_side**2 > most // self._token_side**2:
            raise ValueError(f"min_pixels {least} is above the server's most, {most}")
        return self._with_options(options)

    def low_detail(self) -> Self:
        def capped(options: Options, default: float, budget: float) -> Options:
            most = min(LOW_DETAIL_PIXELS, options.max_pixels or default, self._pixel_limit(budget))
            return options.updated({"max_pixels": int(most)})

        return replace(
            self,
            image_options=capped(self.image_options, self.max_pixels, self.image_budget),
            clip_options=capped(self.clip_options, math.inf, self.frame_budget),
        )

    def layout(self, width: int, height: int) -> Layout:
        options = self.image_options
        if not (sides := self._exact_sides(width, height, options, self.image_budget)):
            least = options.min_pixels or self.min_pixels
            most = options.max_pixels or max(self.max_pixels, least)
            sides = self._fit(width, height, least, min(most, self._pixel_limit(self.image_budget)))
            if options.min_pixels or options.max_pixels:
                self._check_not_reduced(width, height, options, most, self.image_budget)
        return self._layout(sides, 1, self.placeholders[0])

    def views(self, image: Image, layout: Layout) -> list[Image]:
        return [image.resize(layout.size, Resampling.BICUBIC)]

    def frames_wanted(self, clip: ClipInfo, budget: TokenBudget) -> int:
        pair_tokens = min(PAIR_TOKENS[0], math.prod(self._frame_sides(clip, 1, math.inf)))
        whole_pairs = (max(1, tokens // pair_tokens) * pair_tokens for tokens in budget)
        return self.sampling.count(
            clip, self.clip_options, TokenBudget(*whole_pairs), pair_tokens / 2
        )

    def clip_layout(self, clip: ClipInfo, times: Sequence[float], budget: TokenBudget) -> Layout:
        options, pairs = self.clip_options, math.ceil(len(times) / 2)
        explicit = {
            "do_resize: false": options.do_resize is False,
            "resized_width": options.resized_width,
            "size": options.longest_edge,
            "total_pixels": options.total_pixels,
            "min_pixels": options.min_pixels,
        }
        # An explicit budget for the whole clip replaces the default share of the context.
        has_total = options.longest_edge or options.total_pixels
        pair_tokens = math.inf if has_total else max(PAIR_TOKENS[0], budget.default / pairs)
        sides = self._frame_sides(clip, pairs, pair_tokens)
        name = next((name for name, given in explicit.items() if given), None)
        if name and (tokens := pairs * math.prod(sides)) > budget.limit:
            raise ValueError(
                f"with {name}, its {len(times)} frames take {tokens} tokens, and its share of "
                f"--max-model-len is {budget.limit}"
            )
        padded = [*times, times[-1]]
        means = ((padded[2 * pair] + padded[2 * pair + 1]) / 2 for pair in range(pairs))
        return self._layout(
            sides, pairs, "".join(f"<{t:.1f} seconds>{VIDEO_MARKER}" for t in means)
        )

    def clip_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        resized = (self.views(frame, layout)[0] for frame in frames)
        return ([first, next(resized, first)] for first in resized)

    @property
    def _token_side(self) -> int:
        """A token's side, in pixels."""
        return self.patch_size * self.merge_size

    def _with_options(self, options: dict[str, Any]) -> Self:
        if not options:
            return self
        image, clip = for_kind(options, "images_kwargs"), for_kind(options, "videos_kwargs")
        refuse(image | clip, "max_image_size")
        for edge, name in ("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels"):
            if edge in image:  # for a clip, `size` bounds all frames together instead
                image.setdefault(name, image.pop(edge))
        return replace(
            self,
            image_options=self.image_options.updated(image),
            clip_options=self.clip_options.updated(clip),
        )

    def _pixel_limit(self, budget: float) -> int:
        return int(min(budget, self.max_patches // self.merge_size**2 * self._token_side**2))

    def _frame_sides(self, clip: ClipInfo, pairs: int, pair_tokens: float) -> Sides:
        (width, height), options, token_side = clip.size, self.clip_options, self._token_side
        if sides := self._exact_sides(width, height, options, self.frame_budget):
            return sides
        if (grow := token_side / min(width, height)) > 1:
            width, height = int(width * grow), int(height * grow)
        least_total = options.shortest_edge or self.clip_pixels[0]
        # qwen-vl-utils counts a pair's pixels once in total_pixels.
        total = options.longest_edge or 2 * (options.total_pixels or 0)
        most = min(
            (total or max(self.clip_pixels[1], least_total)) / (2 * pairs),
            pair_tokens * token_side**2,
        )
        if (is_capped := options.cap_pixels_per_frame) is None:
            is_capped = not (options.longest_edge or options.max_pixels)
        if is_capped:
            most = min(most, (options.max_video_tokens or PAIR_TOKENS[1]) * token_side**2)
        least = max(least_total / (2 * pairs), options.min_pixels or 0)
        most = min(max(most, options.min_pixels or 0), options.max_pixels or math.inf)
        if options.min_pixels or options.max_pixels:
            self._check_not_reduced(width, height, options, most, self.frame_budget)
        return self._fit(width, height, least, min(most, self._pixel_limit(self.frame_budget)))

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
        """Returns the size in tokens nearest to the image's, with an area within the bounds."""
        token_side = self._token_side
        sides = [round(side / token_side) for side in (width, height)]
        if (area := math.prod(sides) * token_side**2) > most:
            shrink = math.sqrt(width * height / most)
            sides = [math.floor(side / shrink / token_side) for side in (width, height)]
        elif area < (least := min(least, most)):
            grow = math.sqrt(least / (width * height))
            sides = [math.ceil(side * grow / token_side) for side in (width, height)]
        return max(1, sides[0]), max(1, sides[1])

    def _layout(self, sides: Sides, views: int, markup: str) -> Layout:
        across, down = sides
        grid = Grid(down * self.merge_size, across * self.merge_size, self.merge_size)
        return Layout((across * self._token_side, down * self._token_side), (grid,) * views, markup)


def _check_aspect_ratio(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"it is {width}x{height}, and the model takes no image with one side "
            f"more than {MAX_ASPECT_RATIO} times the other"
        )
