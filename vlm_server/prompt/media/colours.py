"""Takes any depth, colour space and transparency to what a screen shows."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image, ImageCms

LEVELS = np.arange(0, 256, 17, dtype=np.uint8)
SWATCHES = np.stack(np.meshgrid(LEVELS, LEVELS, LEVELS), -1).reshape(1, -1, 3)


def on_screen(image: Image.Image) -> Image.Image:
    """sRGB in 8 bits, with white behind any transparency."""
    profile, image = image.info.get("icc_profile"), _in_eight_bits(image)
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    layers = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(_in_srgb(layers, profile), mask=layers.getchannel("A"))
    return paper


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of deep greys clips instead of scaling."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, tags = np.nan_to_num(np.asarray(image)), getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, [16])[0] - 1
    else:  # these do not say what white is
        usual = (1, 255, 2**16 - 1) if image.mode == "F" else (255, 2**16 - 1)
        white = next((level for level in usual if values.max() <= level), values.max())
    grey = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # a scan that counts ink
        grey = 255 - grey
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    if profile:
        with contextlib.suppress(OSError, ImageCms.PyCMSError):  # browsers pass over a bad one
            srgb = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, image.mode, "RGB")
            if image.mode != "RGB" or _changes_colours(transform):
                return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """A profile's name does not tell: linear and wide-gamut ones have "sRGB" in theirs too."""
    shown = np.asarray(transform.apply(Image.fromarray(SWATCHES)), int)
    return bool(np.abs(shown - SWATCHES).mean() > 0.5)
