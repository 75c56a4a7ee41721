"""Turns decoded video frames into upright sRGB images, as a player shows them."""

import math
import struct
from typing import Any

from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image
from PIL.Image import Transpose

from vlm_server.prompt.media.colours import to_srgb
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.video_hdr import UNSPECIFIED, srgb_table

MAX_SHOWN_PIXELS = 4096 * 2304  # a larger frame is scaled down while it is converted to RGB
MAX_STRETCH = 10
RESERVED_MATRIX = 3
# swscale's accurate rounding and full chroma. An HDR curve would enlarge the fast path's errors.
PRECISE = 0x40000 | 0x2000
# Maps the signs of (a, b, c, d) in a display matrix to a rotation or a flip. The matrix moves
# (x, y) to (ax + cy, bx + dy).
MATRIX_TRANSPOSES = {
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}
ROTATIONS = {1: Transpose.ROTATE_90, 2: Transpose.ROTATE_180, 3: Transpose.ROTATE_270}
SIDEWAYS = [method for (a, *_), method in MATRIX_TRANSPOSES.items() if not a]


class Display:
    def __init__(
        self, largest: tuple[int, int], stretch: float, first: Any, has_alpha: bool
    ) -> None:
        """`largest` is the largest frame's size, and `stretch` a pixel's width over its height."""
        if not 1 / MAX_STRETCH <= stretch <= MAX_STRETCH:
            raise MediaError(f"the video's pixels are stretched more than {MAX_STRETCH} to 1")
        self._stretch = stretch
        self._transpose, self._profile = _transpose_and_profile(first)
        width, height = max(1, round(largest[0] * stretch)), largest[1]
        self.size = (height, width) if self._transpose in SIDEWAYS else (width, height)
        shrink = min(1, math.sqrt(MAX_SHOWN_PIXELS / (width * height)))
        self._canvas = max(1, round(width * shrink)), max(1, round(height * shrink))
        # Copies of 4 bytes a pixel: two of ours, and the one that the caller still holds.
        copies = 3 + 2 * (has_alpha or bool(self._profile))
        self.peak_bytes = 4 * copies * math.prod(self._canvas) + (32 << 20)  # and a lookup table
        self._tags: tuple[int, int] | None = None
        self._table: Any = None

    def image(self, frame: Any, alpha: Any, scaler: VideoReformatter) -> Image.Image:
        """`alpha` is None, or a frame whose luma is the opacity."""
        if (tags := (frame.color_trc, frame.color_primaries)) != self._tags:
            self._tags, self._table = tags, srgb_table(*tags)
        size = self._fitted(frame.width * self._stretch, frame.height)
        image = _rgb(frame, size, scaler, is_precise=bool(self._table))
        if self._table:
            image = image.filter(self._table)
        elif self._profile:
            image.info["icc_profile"] = self._profile
        if alpha is not None:
            image.putalpha(_plane_image(alpha.planes[0], "L").resize(size))
        image = to_srgb(image)
        if size != self._canvas:  # the video's frames change their shape
            bordered = Image.new("RGB", self._canvas)
            left, top = (bordered.width - size[0]) // 2, (bordered.height - size[1]) // 2
            bordered.paste(image, (left, top))
            image = bordered
        return image if self._transpose is None else image.transpose(self._transpose)

    def _fitted(self, width: float, height: float) -> tuple[int, int]:
        """Returns the largest size with this aspect ratio that fits the canvas.

        A size within two pixels of the canvas is a rounding error, so the canvas size is returned.
        """
        max_width, max_height = self._canvas
        scale = min(max_width / width, max_height / height)
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
        return self._canvas if max_width - width + max_height - height <= 2 else (width, height)


def has_alpha(pixel_format: Any) -> bool:
    return pixel_format.has_palette or any(part.is_alpha for part in pixel_format.components)


def _rgb(
    frame: Any, size: tuple[int, int], scaler: VideoReformatter, is_precise: bool
) -> Image.Image:
    """Converts a frame to RGB. PyAV's `to_image` makes three more copies under the GIL."""
    tags = frame.color_trc, frame.color_primaries
    # With av 17, swscale refuses tags that it does not know, although it has no use for them.
    frame.color_trc = frame.color_primaries = UNSPECIFIED
    if frame.colorspace == RESERVED_MATRIX:
        frame.colorspace = UNSPECIFIED
    pixel_format, mode = ("rgba", "RGBA") if has_alpha(frame.format) else ("rgb24", "RGB")
    method = (
        Interpolation.BILINEAR if size == (frame.width, frame.height) else Interpolation.BICUBIC
    )
    flags = int(method) | (PRECISE if is_precise else 0)
    rgb = scaler.reformat(frame, *size, pixel_format, interpolation=flags, threads=1)
    frame.color_trc, frame.color_primaries = tags
    return _plane_image(rgb.planes[0], mode)


def _plane_image(plane: Any, mode: str) -> Image.Image:
    size, stride = (plane.width, plane.height), plane.line_size
    return Image.frombytes(mode, size, plane, "raw", mode, abs(stride), 1 if stride > 0 else -1)


def _transpose_and_profile(frame: Any) -> tuple[Transpose | None, bytes | None]:
    """Returns the rotation or flip that a frame's display matrix asks for, and its ICC profile."""
    # Avoid `frame.side_data`: in av 17 it makes a reference cycle that keeps the frame in memory.
    try:
        side_data: Any = SideDataContainer(frame)  # type: ignore[call-arg]
    except ValueError:  # av 17 has no name for some side data, such as a spatial video's
        return ROTATIONS.get(round(frame.rotation / 90) % 4), None
    profile = bytes(side_data["ICC_PROFILE"]) if "ICC_PROFILE" in side_data else None
    if "DISPLAYMATRIX" not in side_data:
        return None, profile
    a, b, _, c, d = struct.unpack_from("5i", bytes(side_data["DISPLAYMATRIX"]))
    nearest = (a, 0, 0, d) if abs(a) + abs(d) >= abs(b) + abs(c) else (0, b, c, 0)
    a, b, c, d = ((entry > 0) - (entry < 0) for entry in nearest)
    return MATRIX_TRANSPOSES.get((a, b, c, d)), profile
