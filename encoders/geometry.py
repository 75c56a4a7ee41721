"""How an image becomes views: rectangles that the tower encodes, each on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from PIL.Image import Image

from vlm_server.encoders.options import Options
from vlm_server.encoders.sampling import ClipInfo, Sampling, TokenBudget


class Grid(NamedTuple):
    """A view's patches. Every count of patches or image tokens comes from here."""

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
        return self.rows // self.merge_size, self.columns // self.merge_size


@dataclass(frozen=True)
class Layout:
    size: tuple[int, int]  # width and height after resizing
    grids: tuple[Grid, ...]
    markup: str  # the image's text in the prompt, with one placeholder for each view
    first_size: tuple[int, int] | None = None  # where a model resizes twice, the size in between
    as_text: bool = False  # the chat template is given the marker in a text part


class Geometry(Protocol):
    """Its methods refuse a size or an option with a ValueError, whose message is for the user."""

    placeholders: ClassVar[tuple[str, ...]]  # the tokens whose place a view's features take
    options: ClassVar[tuple[str, ...]]  # the keys of mm_processor_kwargs that it obeys or refuses

    @property
    def markers(self) -> dict[str, str]:
        """What the chat template writes, by kind of part."""

    @property
    def sampling(self) -> Sampling: ...

    @property
    def clip_options(self) -> Options: ...

    @property
    def view_patch_range(self) -> tuple[int, int]:
        """The smallest bucket that is worth having, and the most patches that a view can have."""

    def requested_patches(self, options: dict[str, Any]) -> int:
        """The patches in one view that explicit pixel counts ask for, or 0.

        The counts are those of the server's `options`, or else the checkpoint's `max_pixels`.
        """

    def with_server_options(self, options: dict[str, Any], max_patches: int) -> Self:
        """With the server's options, scaling views down to `max_patches` where the model allows."""

    def with_request_options(self, options: dict[str, Any]) -> Self:
        """With a request's or a part's options, which cannot raise the server's budget."""

    def low_detail(self) -> Self: ...

    def layout(self, width: int, height: int) -> Layout: ...

    def views(self, image: Image, layout: Layout) -> list[Image]: ...

    def frames_wanted(self, clip: ClipInfo, budget: TokenBudget) -> int: ...

    def clip_layout(self, clip: ClipInfo, times: Sequence[float], budget: TokenBudget) -> Layout:
        """`times` are the sampled frames', in seconds."""

    def clip_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        """Each view's frames."""
