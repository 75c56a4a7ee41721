"""Videos are read as a player shows them, or refused by name."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from chats import picture
from videos import (
    ANIMATIONS,
    animation,
    encoded,
    numbered,
    shown,
    spliced,
    with_display_matrix,
)
from vlm_server.prompt.media.video import Video


def first_frame(data):
    video = Video(data)
    return next(video.frames(video.sample(1)))


def centre(image):
    return image.getpixel((image.width // 2, image.height // 2))


# Time

UNEVEN = {  # each frame's start, and the last one's duration
    "busy, then calm": ([n / 50 for n in range(50)] + [1, 3, 5, 7, 9], 0.1),
    "one long still": ([0, 0.1, 0.2, 8.7, 8.8, 8.9, 9], 0.1),
    "a long last frame": ([0, 0.1, 0.2, 0.3], 8.8),
}


@pytest.mark.parametrize("kind", ["mp4", "webm", "avi", *ANIMATIONS])
@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_frames_are_sampled_by_time(name, kind):
    starts, last = UNEVEN[name]
    frames = numbered(len(starts))
    if kind in ANIMATIONS:
        data = animation(frames, kind, [round(1000 * s) for s in [*np.diff(starts), last]])
    else:
        codec = {"mp4": "libx264", "webm": "libvpx", "avi": "mpeg4"}[kind]
        data = encoded(frames, codec, kind, starts, last, max_b_frames=0)
    times, numbers = shown(data, 10)
    assert Video(data).seconds == pytest.approx(9.1, abs=0.11)
    assert times == pytest.approx(range(10), abs=0.11)
    assert numbers == [np.searchsorted(starts, time + 1e-6) - 1 for time in times]


@pytest.mark.parametrize(
    ("codec", "container", "options"),
    [
        ("libx264", "matroska", {"x264-params": "open-gop=1"}),
        ("libx264", "avi", {}),
        ("libx265", "mp4", {}),
        ("mpeg4", "avi", {"bf": "2"}),
        ("mpeg4", "avi", {}),
    ],
)
@pytest.mark.parametrize("count", [4, 23, 100])
def test_a_constant_rate_keeps_the_indices_of_transformers(codec, container, options, count):
    times = [number * 1001 / 30000 for number in range(50)]  # which are rounded to milliseconds
    data = encoded(numbered(50), codec, container, times, options=options | {"g": "8"})
    assert shown(data, count)[1] == np.linspace(0, 49, min(count, 50)).round().tolist()


@pytest.mark.parametrize("keys", [8, 100])
def test_a_trimmed_mp4_starts_where_its_edit_list_says(keys):
    data = encoded(numbered(20), times=[(n - 5) / 10 for n in range(20)], gop_size=keys)
    assert shown(data, 3) == (pytest.approx([0, 0.7, 1.4]), [5, 12, 19])


# Geometry and colour

MATRICES = [(a, 0, 0, d) for a in (1, -1) for d in (1, -1)]
MATRICES += [(0, b, c, 0) for b in (1, -1) for c in (1, -1)]


@pytest.mark.parametrize(("a", "b", "c", "d"), MATRICES)
def test_every_display_matrix_is_honoured(a, b, c, d):
    stored = picture(48, 32)
    data = with_display_matrix(encoded([stored], "png", "mov", pix_fmt="rgb24"), a, b, c, d)
    y, x = np.indices((32, 48))
    across, down = a * x + c * y, b * x + d * y
    frame = first_frame(data)
    assert Video(data).size == frame.size
    assert np.array_equal(np.asarray(frame)[down - down.min(), across - across.min()], stored)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_anamorphic_pixels_are_made_square(container):
    data = encoded(numbered(2), container=container, sample_aspect_ratio=Fraction(4, 3))
    assert Video(data).size == first_frame(data).size == (128, 64)


def flat_video(rgb, luma, is_full=False, **tags):
    """Ten bits of YUV for one colour from 0 to 1, by the weights of red and blue in `luma`."""
    (red, green, blue), (kr, kb) = rgb, luma
    y = kr * red + (1 - kr - kb) * green + kb * blue
    u, v = (blue - y) / (2 - 2 * kb), (red - y) / (2 - 2 * kr)
    black, white, swing = (0, 1023, 1023) if is_full else (64, 876, 896)
    frame = av.VideoFrame(64, 64, "yuv420p10le")
    levels = black + white * y, 512 + swing * u, 512 + swing * v
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(level), np.uint16))
    tags |= {"pix_fmt": "yuv420p10le", "color_range": 1 + is_full}
    return encoded([frame], options={"qp": "0"}, **tags)


LUMA = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("matrix", LUMA)
def test_the_colour_matrix_and_range_are_honoured(matrix, is_full):
    data = flat_video((0.8, 0.2, 0.4), LUMA[matrix], is_full, colorspace=matrix)
    assert centre(first_frame(data)) == pytest.approx((204, 51, 102), abs=3)


def pq(light):
    power = (light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


def hlg(light):
    display = light * 203 / 1000
    scene = display * (display @ [0.2627, 0.678, 0.0593]) ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def srgb(light):
    return 1.055 * light ** (1 / 2.4) - 0.055


def in_bt2020(light, transfer):
    """What is shown for linear sRGB light, where 1 is the white of paper."""
    gamut = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    signal = {16: pq, 18: hlg, 1: srgb}[transfer](np.array(gamut) @ light)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    return centre(first_frame(flat_video(signal, LUMA[9], **tags)))


@pytest.mark.parametrize("transfer", [16, 18, 1], ids=["PQ", "HLG", "SDR"])
@pytest.mark.parametrize("light", [(0.18, 0.18, 0.18), (0.5, 0.1, 0.05), (0.1, 0.3, 0.55)])
def test_ordinary_colours_in_bt2020_come_out_as_in_srgb(transfer, light):
    assert in_bt2020(light, transfer) == pytest.approx(255 * srgb(np.array(light)), abs=6)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_highlights_are_compressed_and_not_clipped(transfer):
    paper, bright, lamp = (in_bt2020([light] * 3, transfer)[1] for light in (1, 2, 4.5))
    assert 225 < paper < bright < lamp


@pytest.mark.parametrize("kind", ["png", "libvpx-vp9", "libvpx", *ANIMATIONS])
def test_transparency_has_white_behind_it(kind):
    frames = [Image.new("RGBA", (64, 64)) for _ in range(2)]
    for number, frame in enumerate(frames):
        frame.paste((200, 0, 0, 255), (0, 0, 16 + 8 * number, 64))
    if kind in ANIMATIONS:
        data = animation(frames, kind)
    else:
        planes = [av.VideoFrame.from_ndarray(np.array(frame), "rgba") for frame in frames]
        container, pix_fmt = ("mov", "rgba") if kind == "png" else ("webm", "yuva420p")
        options = {} if kind == "png" else {"auto-alt-ref": "0"}
        data = encoded(planes, kind, container, pix_fmt=pix_fmt, options=options)
    video = Video(data)
    before, after = video.frames(video.sample(2))
    assert before.getpixel((20, 32)) == pytest.approx((255, 255, 255), abs=8)
    assert after.getpixel((20, 32)) == pytest.approx((200, 0, 0), abs=24)
    assert after.getpixel((50, 32)) == pytest.approx((255, 255, 255), abs=8)


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9", "libsvtav1", "libx264", "libx265"])
def test_frames_of_another_size_are_fitted_into_the_largest(codec):
    headers = {
        "libx264": {"x264-params": "repeat-headers=1:bframes=0"},
        "libx265": {"x265-params": "repeat-headers=1:bframes=0:log-level=none"},
    }
    sizes, options = [(128, 64), (512, 256), (64, 64)], headers.get(codec, {})
    parts = ([Image.new("RGB", size, "white")] * 2 for size in sizes)
    video = Video(spliced(encoded(frames, codec, "matroska", options=options) for frames in parts))
    lit = [frame.point(lambda v: v > 127).getbbox() for frame in video.frames(video.sample(6))]
    assert video.size == (512, 256)
    assert lit == [(0, 0, 512, 256)] * 4 + [(128, 0, 384, 256)] * 2


@pytest.mark.parametrize("kind", ["WEBP", "PNG"])
def test_an_animation_is_turned_upright(kind):
    (exif := Image.Exif())[0x112] = 6
    data = animation(numbered(2), kind, exif=exif.tobytes())
    assert Video(data).size == (frame := first_frame(data)).size == (64, 96)
    assert min(frame.getpixel((60, 4))) > 200
