"""The interface to a family's image processing: how an image or a video is cut into views.

A view is what the vision encoder attends within: a whole image, a tile, or the frames that share
one temporal patch.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from vlm_server.encoders.frame_sampling import FrameSampling, TokenBudget, VideoInfo
from vlm_server.encoders.options import Options


class Grid(NamedTuple):
    """A view's size in patches. Every count of patches or image tokens is derived from it."""

    rows: int
    columns: int
    merge_size: int

    @property
    def patches(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.patches // self.merge_size**2

    @property
    def merged(self) -> tuple[int, int]:
        """The view's rows and columns in tokens."""
        return self.rows // self.merge_size, self.columns // self.merge_size


@dataclass(frozen=True)
class Layout:
    """The views of one image or video, and its text in the prompt. It needs no pixels."""

    size: tuple[int, int]  # width and height after resizing
    grids: tuple[Grid, ...]
    markup: str  # the image's text in the prompt, with one placeholder for each view
    first_size: tuple[int, int] | None = None  # after the first resize, if there are two
    as_text: bool = False  # whether the chat template gets the marker inside a text part
    frames_per_view: int = 1
    fills_budget: bool = False  # whether `size` depends only on the image's aspect ratio


class Geometry(Protocol):
    """A family's rules for resizing, tiling and frame sampling, with the options given so far.

    A method refuses a size or an option by raising a ValueError, whose message the user sees.
    """

    placeholders: ClassVar[tuple[str, ...]]  # the tokens that a view's features replace
    options: ClassVar[tuple[str, ...]]  # the keys of mm_processor_kwargs that it obeys or refuses

    @property
    def markers(self) -> dict[str, str]:
        """The text that the chat template writes for an "image" part and for a "video" part."""

    @property
    def sampling(self) -> FrameSampling: ...

    @property
    def video_options(self) -> Options: ...

    @property
    def view_patch_range(self) -> tuple[int, int]:
        """The smallest useful vision bucket, and the most patches that a view can have."""

    def requested_patches(self, options: dict[str, Any]) -> int:
        """Returns the patches in one view that explicit pixel counts ask for, or 0.

        The counts are those of the server's `options`, or else the checkpoint's `max_pixels`.
        """

    def with_server_options(self, options: dict[str, Any], max_patches: int) -> Self:
        """Applies the server's options. Views are scaled down to `max_patches` where possible."""

    def with_request_options(self, options: dict[str, Any]) -> Self:
        """Applies a request's or a part's options, which cannot raise the server's budget."""

    def low_detail(self) -> Self:
        """Applies `"detail": "low"`."""

    def layout(self, width: int, height: int) -> Layout:
        """Lays out an image of this size."""

    def views(self, image: Image, layout: Layout) -> list[Image]:
        """Resizes an image and cuts it into the layout's views."""

    def frames_wanted(self, video: VideoInfo, budget: TokenBudget) -> int:
        """Returns the number of frames to sample from a video."""

    def video_layout(self, video: VideoInfo, times: Sequence[float], budget: TokenBudget) -> Layout:
        """Lays out a video. `times` are the timestamps of the sampled frames, in seconds."""

    def video_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        """Resizes the sampled frames, and yields the frames of each view."""

    def token_positions(self, layout: Layout) -> Iterable[tuple[int, NDArray[np.int32]]]:
        """Yields the M-RoPE positions of each run of placeholders that is not numbered like text.

        An item is the index of the run's first view, and [tokens, 3] positions that count from 0.
        A run covers several views if no text lies between them.
        """
