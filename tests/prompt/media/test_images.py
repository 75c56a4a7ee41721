"""Files come out as a browser shows them."""

import gzip
import io
import operator
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from chats import picture, saved
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.images import Picture
from vlm_server.prompt.media.pdf import is_pdf

SMOOTH = picture(7, 5).resize((96, 64), Image.BICUBIC)
GREY = SMOOTH.convert("L")
RESTARTS = {"progressive": True, "restart_marker_rows": 1}
SVG = '<svg xmlns="http://www.w3.org/2000/svg"/>'
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def assert_shows(data, right, error=0):
    ours = Picture(data, operator.call)
    pixels = ours.pixels()
    assert (ours.size, pixels.size, pixels.mode) == (right.size, right.size, "RGB")
    assert np.abs(np.asarray(pixels, int) - np.asarray(right.convert("RGB"))).mean() <= error


def written(image, kind, **options):
    if kind != "HEIF":
        return saved(image, kind, **options)
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF"])
def test_each_lossy_format(kind):
    assert_shows(written(SMOOTH, kind, quality=95), SMOOTH, 6)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "TIFF"])
def test_each_exact_format(kind):
    few_colours = SMOOTH.quantize(200).convert("RGB")
    assert_shows(saved(few_colours, kind), few_colours)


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


def test_a_pngs_metadata_may_be_huge_or_damaged():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "edit " * 2_000_000, zip=True)
    assert_shows(saved(SMOOTH, pnginfo=history, icc_profile=SRGB + bytes(2 << 20)), SMOOTH)
    assert_shows(saved(SMOOTH, dpi=(72, 72)).replace(b"pHYs\0", b"pHYs\1"), SMOOTH)


@pytest.mark.parametrize("missing", [1, 2])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, RESTARTS])
@pytest.mark.parametrize("image", [SMOOTH, GREY, SMOOTH.convert("CMYK")])
def test_a_jpeg_may_lack_its_end_marker(image, options, missing):
    whole = saved(image, "JPEG", quality=95, **options)
    assert_shows(whole[:-missing], Picture(whole).pixels(), 0 if options else 0.1)


def test_a_progressive_jpeg_that_is_cut_short_is_refused():
    whole = saved(picture(96, 64), "JPEG", quality=95, progressive=True)
    last_scan = whole.rindex(b"\xff\xda")
    for end in len(whole) // 2, last_scan, last_scan + 10, last_scan + 500, len(whole) - 40:
        with pytest.raises(OSError, match="truncated"):
            Picture(whole[:end]).pixels()


def test_a_progressive_jpeg_may_have_a_trailer():
    whole = saved(SMOOTH, "JPEG", progressive=True)
    assert_shows(whole + b"a phone's \xff\xda video", Picture(whole).pixels())


def test_endless_structure_is_refused():
    png, jpeg = saved(SMOOTH), saved(SMOOTH, "JPEG", progressive=True)
    empty_chunk = b"\0\0\0\0teXt" + zlib.crc32(b"teXt").to_bytes(4)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    for data, cause in (
        (png[:33] + empty_chunk * 100_000 + png[33:], "100,000 chunks"),
        (jpeg[:2] + b"\xff" * 100_000 + jpeg[2:], "too much metadata"),
        (jpeg[:-2] + last_scan * 100 + jpeg[-2:], "100 scans"),
    ):
        with pytest.raises(MediaError, match=cause):
            Picture(data).pixels()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_missing_pixels_are_not_made_up(kind):
    with pytest.raises(OSError, match="truncated"):
        Picture(saved(SMOOTH, kind)[:-200]).pixels()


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


@pytest.mark.parametrize(
    ("dtype", "white", "outlier"),
    [
        *(("<f4", 1, value) for value in (1.01, 1e30, np.inf, np.nan, -9999)),
        ("<f4", 255, 256),
        ("<f4", 65535, 1e6),
        ("<i4", 255, 2**31 - 1),
    ],
)
def test_one_pixel_does_not_decide_what_is_white(dtype, white, outlier):
    values = (np.asarray(GREY) * (white / 255)).astype(dtype)
    values[0, 0] = outlier
    assert_shows(saved(Image.fromarray(values), "TIFF"), GREY, 0.05)


@pytest.mark.parametrize(("black", "white"), [(0, 1e-4), (0, 4), (0, 4095), (0, 1e9), (-1, 1)])
def test_floats_on_any_scale_are_visible(black, white):
    grey = ImageOps.autocontrast(GREY)
    values = black + np.asarray(grey, np.float32) / 255 * (white - black)
    assert_shows(saved(Image.fromarray(values), "TIFF"), grey, 4)


def test_unsigned_32_bit_integers():
    grey = ImageOps.autocontrast(GREY)
    data = saved(Image.fromarray((np.asarray(grey, "<u4") << 24).view("<i4")), "TIFF")
    signed, unsigned = (struct.pack("<HHII", 339, 3, 1, kind) for kind in (2, 1))
    assert_shows(data.replace(signed, unsigned), grey, 4)


def test_a_deep_scan_in_which_zero_is_white():
    ink = Image.fromarray((255 - np.asarray(GREY)).astype("<u2") * 257)
    assert_shows(saved(ink, "TIFF", tiffinfo={262: 0}), GREY)


def test_a_fax():
    assert_shows(saved(GREY.convert("1"), "TIFF", compression="group4"), GREY.convert("1"))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_the_first_of_several_frames(kind):
    assert_shows(saved(GREY, kind, save_all=True, append_images=[ImageOps.invert(GREY)]), GREY, 3)


def test_a_colour_profile_is_applied_whatever_its_name():
    # Still called sRGB, but with its red and green primaries exchanged.
    odd = SRGB.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    red, green, blue = SMOOTH.split()
    assert_shows(saved(SMOOTH, icc_profile=odd), Image.merge("RGB", (green, red, blue)), 1)
    assert_shows(saved(SMOOTH, icc_profile=SRGB), SMOOTH)


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_a_grey_profile_is_applied(mode):
    linear = SRGB.replace(b"RGB XYZ ", b"GRAYXYZ ").replace(b"rTRC", b"kTRC")
    curve = linear.index(b"para")
    linear = linear[:curve] + b"curv" + bytes(8) + linear[curve + 12 :]
    half = Image.new("L", (4, 4), 128).convert(mode)
    assert_shows(saved(half, icc_profile=linear), Image.new("L", (4, 4), 188), 1)


@pytest.mark.parametrize("kind", ["EPS", "ICO", "PPM", "TGA"])
def test_other_formats_are_not_opened(kind):
    with pytest.raises(MediaError, match="not an image in any of"):
        Picture(saved(SMOOTH, kind))


@pytest.mark.parametrize(
    "data",
    [
        SVG.encode(),
        f'<?xml version="1.0"?>\n<!-- {"%PDF-1.4 " * 900} -->\n{SVG}'.encode("utf-8-sig"),
        f'<!DOCTYPE svg PUBLIC "-//W3C//DTD SVG 1.1//EN" "svg11.dtd">{SVG}'.encode(),
        SVG.encode("utf-16"),
        gzip.compress(SVG.encode()),
    ],
    ids=["bare", "prolog", "doctype", "utf-16", "gzip"],
)
def test_svg_is_refused_by_name(data):
    assert not is_pdf(data)
    with pytest.raises(MediaError, match="is an SVG"):
        Picture(data)


def test_a_web_page_with_an_icon_is_not_called_an_svg():
    with pytest.raises(MediaError, match="not an image in any of"):
        Picture(f"<!doctype html><body>{SVG}".encode())


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(20_000, 20_000), (60_000, 60_000), (70_000, 1)])
def test_a_huge_picture_is_refused_by_its_header(size):
    data = bytearray(saved(SMOOTH, "BMP"))
    data[18:26] = struct.pack("<2i", *size)
    with pytest.raises(MediaError, match="more than 256,000,000 pixels"):
        Picture(bytes(data))


def test_a_200_megapixel_photo_is_decoded_at_a_smaller_size():
    photo = Picture(saved(Image.new("L", (16320, 12240), 90), "JPEG"))
    assert (photo.size, photo.pixels().size) == ((16320, 12240), (8160, 6120))
