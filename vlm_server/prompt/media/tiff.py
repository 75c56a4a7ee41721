"""Finds a TIFF's pages, and tells camera raw files from other TIFFs."""

import itertools
from collections.abc import Iterator
from typing import IO

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.formats import camera_raw

REDUCED, MASK = 1, 4  # bits of NewSubfileType
SENSOR_DATA = (32803, 34892)  # the photometric interpretations CFA and LinearRaw


def page_frames(file: IO[bytes]) -> Iterator[int]:
    """Yields the indices of the frames that are neither thumbnails, pyramid levels nor masks."""
    has_page = False
    for frame, tags in enumerate(_directories(file)):
        kind = tags.get(Tag.NewSubfileType, 0)
        is_reduced = kind & REDUCED or tags.get(Tag.SubfileType) == 2
        # Most raw formats begin with a thumbnail, and keep the sensor's data in its SubIFDs.
        if (
            Tag.DNGVersion in tags
            or tags.get(Tag.PhotometricInterpretation) in SENSOR_DATA
            or (is_reduced and not has_page and Tag.SubIFDs in tags)
        ):
            raise camera_raw()
        if not is_reduced and not kind & MASK:
            has_page = True
            yield frame
    if not has_page:
        yield 0


def seek_page(image: TiffImageFile, frame: int) -> None:
    image.seek(frame)
    if Tag.InterColorProfile not in image.tag_v2:  # Pillow keeps the first page's ICC profile
        image.info.pop("icc_profile", None)
    # Drop XMP. Pillow would apply its orientation on load, but not to the size reported earlier.
    image.info.pop("xmp", None)


def resolution(image: TiffImageFile) -> tuple[float, float]:
    """Returns the upright page's horizontal and vertical resolution. Zero means unknown."""
    across, down = (image.tag_v2.get(tag, 0) for tag in (Tag.XResolution, Tag.YResolution))
    return (down, across) if image.tag_v2.get(Tag.Orientation) in (5, 6, 7, 8) else (across, down)


def _directories(file: IO[bytes]) -> Iterator[ImageFileDirectory_v2]:
    file.seek(0)
    header = file.read(16)
    header = header if header[2:3] == b"+" else header[:8]  # BigTIFF's is longer
    offset, seen = ImageFileDirectory_v2(header).next, set[int]()
    for number in itertools.count(1):
        if not offset or offset in seen:
            return
        seen.add(offset)
        file.seek(offset)
        (tags := ImageFileDirectory_v2(header)).load(file)
        if Tag.ImageWidth not in tags and Tag.SubIFDs not in tags:
            raise MediaError(f"the TIFF is cut short or damaged at page {number}")
        yield tags
        offset = tags.next
