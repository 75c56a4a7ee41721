"""Converts any bit depth, colour space and transparency to 8-bit sRGB."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag

STRIP_PIXELS = 1 << 20
LEVELS = np.arange(0, 256, 17, dtype=np.uint8)
SWATCHES = np.stack(np.meshgrid(LEVELS, LEVELS, LEVELS), -1).reshape(1, -1, 3)
SAMPLE_SIDE = 1024
OUTLIERS = 0.001  # the fraction of darkest and of brightest pixels ignored when estimating levels
OVERSHOOT = 1.25  # values may reach this multiple of white, after sharpening or resampling
# Maps each common white level to the lowest peak value at which an image is assumed to use it.
WHITE_LEVELS = {1: 1 / 64, 255: 32, 2**16 - 1: 2**13}

Transform = ImageCms.ImageCmsTransform


def to_srgb(image: Image.Image, factor: int = 1) -> Image.Image:
    """Returns 8-bit sRGB, with white behind any transparency and each side divided by `factor`.

    It works in strips, because each step makes a copy.
    """
    is_deep = image.mode.startswith(("I", "F"))
    to_grey = _deep_grey_converter(image) if is_deep else None
    mode = (
        "L" if is_deep or image.mode in ("L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    )
    transform = _transform(image.info.get("icc_profile"), mode)
    if image.mode == "RGB" and factor == 1 and not transform and not image.has_transparency_data:
        return image

    def convert(strip: Image.Image) -> Image.Image:
        strip = _flattened(to_grey(strip) if to_grey else strip, mode, transform)
        return strip.reduce(factor) if factor > 1 else strip

    if image.width * image.height <= STRIP_PIXELS:
        return convert(image)
    size = math.ceil(image.width / factor), math.ceil(image.height / factor)
    converted = Image.new("RGB", size, None)
    for top, strip in strips(image, factor):
        converted.paste(convert(strip), (0, top // factor))
    return converted


def strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yields each horizontal strip and its first row, which is a multiple of `multiple`."""
    rows = max(1, STRIP_PIXELS // image.width // multiple) * multiple
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _flattened(image: Image.Image, mode: str, transform: Transform | None) -> Image.Image:
    if not image.has_transparency_data:
        return _in_srgb(image, mode, transform)
    layers = _in_mode(image, "LA" if mode == "L" else "RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(_in_srgb(layers, mode, transform), mask=layers.getchannel("A"))
    return background


def _in_srgb(image: Image.Image, mode: str, transform: Transform | None) -> Image.Image:
    image = _in_mode(image, mode)
    return transform.apply(image) if transform else _in_mode(image, "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _transform(profile: bytes | None, mode: str) -> Transform | None:
    if profile:
        with contextlib.suppress(OSError, ImageCms.PyCMSError):  # browsers ignore a bad profile
            srgb = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
            if mode != "RGB" or _changes_colours(transform):
                return transform
    return None


def _changes_colours(transform: Transform) -> bool:
    """Whether the transform visibly changes a grid of test colours.

    The profile's name cannot tell, because linear and wide-gamut profiles are also named "sRGB".
    """
    converted = np.asarray(transform.apply(Image.fromarray(SWATCHES)), int)
    return bool(np.abs(converted - SWATCHES).mean() > 0.5)


def _deep_grey_converter(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Returns a function that scales 16- and 32-bit greys to 8 bits. Pillow would clip them."""
    tags, transparent_value = getattr(image, "tag_v2", {}), image.info.get("transparency")
    is_unsigned = image.mode == "I" and tags and tags.get(Tag.SampleFormat, [1])[0] == 1

    def values_of(part: Image.Image) -> NDArray[Any]:
        return np.asarray(part).view(np.uint32) if is_unsigned else np.asarray(part)

    if image.mode.startswith("I;16"):
        black, white = 0.0, 2 ** tags.get(Tag.BitsPerSample, [16])[0] - 1
    else:
        size = min(image.width, SAMPLE_SIDE), min(image.height, SAMPLE_SIDE)
        black, white = _black_and_white(values_of(image.resize(size, Image.Resampling.NEAREST)))

    def to_grey(strip: Image.Image) -> Image.Image:
        values = values_of(strip)
        with np.errstate(all="ignore"):
            scaled = (values - np.float32(black)) * np.float32(255 / (white - black))
        grey = np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)
        if tags.get(Tag.PhotometricInterpretation) == 0:  # in this TIFF, zero is white
            grey = 255 - grey
        if isinstance(transparent_value, int):
            grey[values == transparent_value] = 255
        return Image.fromarray(grey)

    return to_grey


def _black_and_white(sample: NDArray[Any]) -> tuple[float, float]:
    """Estimates the black and white levels, which float and 32-bit images do not state."""
    values = sample[np.isfinite(sample)]
    if not values.size:
        return 0, 1
    # Ignore the lowest value if it is zero or negative. It may be a black background or a marker
    # for missing data, and cover nearly all of the pixels.
    if (lowest := float(values.min())) <= 0 and (above := values[values > lowest]).size:
        values = above
    low = float(np.quantile(values, OUTLIERS, method="higher"))
    high = float(np.quantile(values, 1 - OUTLIERS, method="lower"))
    if high <= 0 or low < (1 - OVERSHOOT) * high:  # signed data
        black = low if low < high else lowest
        return (black, high) if black < high else (0, 1)
    whites = (white for white, least in WHITE_LEVELS.items() if least <= high <= OVERSHOOT * white)
    return 0, next(whites, high)
