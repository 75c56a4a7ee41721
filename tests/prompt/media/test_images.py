"""Files come out as a browser shows them."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from chats import picture, saved
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.images import Picture

SMOOTH = picture(7, 5).resize((96, 64), Image.BICUBIC)
GREY = SMOOTH.convert("L")


def assert_shows(data, right, error=0):
    ours = Picture(data)
    pixels = ours.pixels()
    assert (ours.size, pixels.size, pixels.mode) == (right.size, right.size, "RGB")
    assert np.abs(np.asarray(pixels, int) - np.asarray(right.convert("RGB"))).mean() <= error


def written(image, kind, **options):
    if kind != "HEIF":
        return saved(image, kind, **options)
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_each_format(kind):
    assert_shows(
        written(SMOOTH, kind, quality=95) if kind != "TIFF" else saved(SMOOTH, kind), SMOOTH, 6
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(kind, orientation):
    tagged = SMOOTH.copy()
    tagged.getexif()[0x0112] = orientation
    data = written(SMOOTH, kind, exif=tagged.getexif().tobytes())
    assert_shows(data, ImageOps.exif_transpose(tagged), 8)


@pytest.mark.parametrize("extra", [{"exif": b"Exif\0\0II*\0\xff\xff"}, {"icc_profile": b"broken"}])
def test_damaged_metadata_is_passed_over(extra):
    assert_shows(saved(SMOOTH, "JPEG", quality=95, **extra), SMOOTH, 4)


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("TIFF", "RGBA"), ("WEBP", "RGBA")]
)
def test_white_is_behind_transparency(kind, mode):
    ink = Image.new(mode, GREY.size)
    ink.putalpha(GREY)
    assert_shows(saved(ink, kind), ImageOps.invert(GREY), 0.5)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palettes_transparent_entry(kind):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([0, 0, 0, 200, 0, 0])
    right = Image.fromarray(np.array([[[255, 255, 255], [200, 0, 0]]], np.uint8))
    assert_shows(saved(image, kind, transparency=0), right)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    assert_shows(saved(SMOOTH.convert("CMYK"), kind), SMOOTH, 4)


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "<i4", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_greys(kind, dtype, white):
    values = np.asarray(GREY) * (white / 255)
    assert_shows(saved(Image.fromarray((values + (white > 1) / 2).astype(dtype)), kind), GREY)


def test_a_fax():
    assert_shows(saved(GREY.convert("1"), "TIFF", compression="group4"), GREY.convert("1"))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_of_several_frames(kind):
    assert_shows(saved(GREY, kind, save_all=True, append_images=[ImageOps.invert(GREY)]), GREY, 3)


def test_a_colour_profile_is_applied():
    # sRGB's profile under another name, with its red and green primaries exchanged.
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    odd = srgb.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    odd = odd.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))
    red, green, blue = SMOOTH.split()
    assert_shows(saved(SMOOTH, icc_profile=odd), Image.merge("RGB", (green, red, blue)), 1)
    assert_shows(saved(SMOOTH, icc_profile=srgb), SMOOTH)


@pytest.mark.parametrize("kind", ["EPS", "ICO", "PPM", "TGA"])
def test_other_formats_are_not_opened(kind):
    with pytest.raises(MediaError, match="not an image in any of"):
        Picture(saved(SMOOTH, kind))


@pytest.mark.parametrize("size", [(20_000, 20_000), (60_000, 60_000), (70_000, 1)])
def test_a_huge_picture_is_refused_by_its_header(size):
    data = bytearray(saved(SMOOTH, "BMP"))
    data[18:26] = struct.pack("<2i", *size)
    with pytest.raises(MediaError, match="more than 256,000,000 pixels"):
        Picture(bytes(data))


def test_a_200_megapixel_photo_is_decoded_at_a_smaller_size():
    photo = Picture(saved(Image.new("L", (16320, 12240), 90), "JPEG"))
    assert (photo.size, photo.pixels().size) == ((16320, 12240), (8160, 6120))
