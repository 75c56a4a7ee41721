"""Files of several pages, faxes, and the formats that a worker parses."""

import io
import operator
import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from chats import document, picture, saved, user
from rig import Prompts
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.images import Picture, pictures
from vlm_server.types.errors import RequestError

PAGES = [picture(96, 64), picture(64, 128, 1).convert("1"), picture(70, 70, 2).convert("L")]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def tiff(*frames):
    """Each frame is an image and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, tags in frames:
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    return file.getvalue()


def heic(*images, **options):
    heif = pillow_heif.HeifFile()
    for image in images:
        heif.add_from_pillow(image)
    heif.save(file := io.BytesIO(), **options)
    return file.getvalue()


def shown(data):
    return [each.pixels().tobytes() for each in pictures(data, 9, operator.call)]


def test_each_page_of_a_tiff_is_an_image(qwen):
    prompts = Prompts(qwen, limit_mm_per_prompt={"image": 3})
    data = tiff(*((page, {}) for page in PAGES))
    for part in data, document(data):
        assert prompts.build([user(part)]).spans == prompts.build([user(*PAGES)]).spans
    with pytest.raises(RequestError, match="TIFF has too many pages: at most 2 more"):
        prompts.tokenize([user(data, PAGES[0])])
    with pytest.raises(RequestError, match="cut short or damaged at page 3"):
        prompts.tokenize([user(data[: len(tiff((PAGES[0], {}), (PAGES[1], {})))])])


def test_thumbnails_and_masks_are_not_pages():
    small = PAGES[0].reduce(4)
    data = tiff((small, {254: 1}), (PAGES[0], {254: 2}), (PAGES[1], {254: 4}), (small, {255: 2}))
    assert shown(data) == [PAGES[0].tobytes()]


def test_a_page_does_not_take_the_profile_of_another():
    odd = SRGB.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    first, second = shown(tiff((PAGES[0], {34675: odd}), (PAGES[0], {})))
    assert first != second == PAGES[0].tobytes()


def test_each_image_of_a_heic_is_shown_with_the_primary_first():
    data = heic(Image.new("RGB", (64, 32)), Image.new("RGB", (32, 48), "white"), primary_index=1)
    images = [each.pixels() for each in pictures(data, 2, operator.call)]
    assert [(each.size, each.getpixel((0, 0))[0] > 127) for each in images] == [
        ((32, 48), True),
        ((64, 32), False),
    ]


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        ("TIFF", {"dpi": (204, 98), "compression": "group3"}, (204, 204)),
        ("TIFF", {"dpi": (200, 400)}, (408, 98)),
        ("TIFF", {"dpi": (200, 100), "tiffinfo": {274: 6}}, (196, 204)),
        ("TIFF", {"dpi": (300, 1)}, (204, 98)),
        ("TIFF", {"tiffinfo": {282: 300}}, (204, 98)),
        ("PNG", {"dpi": (204, 98)}, (204, 204)),
        ("JPEG", {"dpi": (72, 96)}, (204, 98)),
    ],
)
def test_a_fax_keeps_the_shape_of_its_paper(kind, options, size):
    fax = Picture(saved(Image.new("1", (204, 98)), kind, **options), operator.call)
    assert fax.size == fax.pixels().size == size


@pytest.mark.parametrize(
    "data",
    [
        tiff((PAGES[0], {50706: b"\1\4\0\0"})),
        tiff((PAGES[0], {254: 1, 330: 8})),
        b"II*\0\x10\0\0\0CR\2\0" + bytes(99),
        b"\0\0\0\x18ftypcrx " + bytes(99),
        b"FUJIFILMCCD-RAW " + saved(PAGES[0], "JPEG"),
    ],
    ids=["dng", "nef", "cr2", "cr3", "raf"],
)
def test_a_camera_raw_file_is_not_answered_from_its_thumbnail(data):
    with pytest.raises(MediaError, match="camera raw"):
        Picture(data, operator.call)


def test_a_large_file_reaches_its_worker(qwen):
    prompts, image = Prompts(qwen), picture(96, 64)
    data = saved(image, "TIFF", compression="tiff_lzw") + bytes(9 << 20)
    assert prompts.build([user(data)]).spans == prompts.build([user(image)]).spans


def test_the_heic_library_stays_out_of_the_callers_process():
    script = (
        "import sys; from vlm_server.prompt.media.images import Picture; "
        "print(Picture(sys.stdin.buffer.read()).pixels().size, 'pi_heif' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=heic(PAGES[0]))
    assert printed == b"(96, 64) False\n"
