"""How an image becomes views: rectangles that the tower encodes, each on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from PIL.Image import Image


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


class Geometry(Protocol):
    placeholders: ClassVar[tuple[str, ...]]  # the tokens whose place a view's features take
    markers: ClassVar[dict[str, str]]  # what the chat template writes, by kind of part
    options: ClassVar[tuple[str, ...]]  # the fields that mm_processor_kwargs may set

    @property
    def view_patches(self) -> tuple[int, int]:
        """The smallest bucket that is worth having, and the most patches that a view can have."""

    def configured(self, options: dict[str, Any], max_patches: int) -> Self:
        """With the user's options, scaling views down to `max_patches` where the model allows."""

    def narrowed(self, options: dict[str, Any]) -> Self:
        """With a request's options, which may not make an image cost more than the server's."""

    def low_detail(self) -> Self: ...

    def layout(self, width: int, height: int) -> Layout: ...

    def views(self, image: Image, layout: Layout) -> list[Image]: ...

    def frames_wanted(self, seconds: float, tokens: int) -> int:
        """How many frames to sample from a clip that may take about so many tokens."""

    def clip_layout(self, width: int, height: int, times: Sequence[float], tokens: int) -> Layout:
        """`times` are the sampled frames', in seconds."""

    def clip_views(self, frames: Iterator[Image], layout: Layout) -> Iterator[list[Image]]:
        """Each view's frames."""
