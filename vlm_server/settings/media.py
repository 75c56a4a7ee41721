"""The settings for images and video. A request may give some of them too."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from vlm_server.settings.keys import Keys


class MediaLimits(Keys):
    image: NonNegativeInt = 100
    video: NonNegativeInt = 4


Count = Annotated[int, Field(gt=0, lt=2**40)]
# The keys of a content part that are options for its picture or clip.
OPTION_NAMES = frozenset(
    {"min_pixels", "max_pixels", "do_image_splitting", "fps", "num_frames", "do_sample_frames"}
)


class ProcessorOptions(Keys):
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    do_image_splitting: bool | None = None
    fps: float | None = Field(None, gt=0, le=1000)
    num_frames: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_transformers_spells_it(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given, names = dict(given), {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        if given.get("do_sample_frames") is True:
            del given["do_sample_frames"]
        if isinstance(size := given.get("size"), dict) and size.keys() == names.keys():
            given = {names[key]: area for key, area in given.pop("size").items()} | given
        return given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels {self.min_pixels} is above max_pixels {self.max_pixels}")
        return self
