"""Clips are read as a player shows them, or refused by name."""

import io
import struct
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from chats import picture, saved
from files import frame_number, numbered_frame
from videos import (
    animation,
    blank_gif,
    encoded,
    numbered,
    spliced,
    with_display_matrix,
    with_zeroed_packets,
)
from vlm_server.prompt.media import video_limits
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.video import Clip, is_animation, is_clip

LIVE = {"live": "1"}  # as a browser records: no duration, no cues and no size for the whole
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
ANIMATIONS = ["GIF", "WEBP", "PNG", "AVIF"]


def shown(data, count):
    """The sampled frames' times, and their numbers."""
    clip = Clip(data)
    positions = clip.sample(count)
    return clip.times(positions), [frame_number(frame) for frame in clip.frames(positions)]


def first_frame(data):
    clip = Clip(data)
    return next(clip.frames(clip.sample(1)))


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
    assert Clip(data).seconds == pytest.approx(9.1, abs=0.11)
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
    assert Clip(data).size == frame.size
    assert np.array_equal(np.asarray(frame)[down - down.min(), across - across.min()], stored)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_anamorphic_pixels_are_made_square(container):
    data = encoded(numbered(2), container=container, sample_aspect_ratio=Fraction(4, 3))
    assert Clip(data).size == first_frame(data).size == (128, 64)


def flat_clip(rgb, luma, is_full=False, **tags):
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
    data = flat_clip((0.8, 0.2, 0.4), LUMA[matrix], is_full, colorspace=matrix)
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
    return centre(first_frame(flat_clip(signal, LUMA[9], **tags)))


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
    clip = Clip(data)
    before, after = clip.frames(clip.sample(2))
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
    clip = Clip(spliced(encoded(frames, codec, "matroska", options=options) for frames in parts))
    lit = [frame.point(lambda v: v > 127).getbbox() for frame in clip.frames(clip.sample(6))]
    assert clip.size == (512, 256)
    assert lit == [(0, 0, 512, 256)] * 4 + [(128, 0, 384, 256)] * 2


@pytest.mark.parametrize("kind", ["WEBP", "PNG"])
def test_an_animation_is_turned_upright(kind):
    (exif := Image.Exif())[0x112] = 6
    data = animation(numbered(2), kind, exif=exif.tobytes())
    assert Clip(data).size == (frame := first_frame(data)).size == (64, 96)
    assert min(frame.getpixel((60, 4))) > 200


# Files that are cut short or damaged

NOISE = [picture(96, 64, seed) for seed in range(20)]
WHOLE = {
    "webm": lambda: encoded(NOISE, "libvpx", "webm"),
    "live webm": lambda: encoded(NOISE, "libvpx", "webm", muxing=LIVE),
    "browser's webm": lambda: unsized_clusters(encoded(NOISE, "libvpx", "webm", muxing=LIVE)),
    "mkv": lambda: encoded(NOISE, container="matroska"),
    "avi": lambda: encoded(NOISE, "mpeg4", "avi"),
    "fragmented mp4": lambda: encoded(NOISE, muxing=FRAGMENTED, gop_size=5),
    **{kind: lambda kind=kind: animation(NOISE, kind) for kind in ANIMATIONS},
}


def unsized_clusters(data):
    head, *clusters = data.split(name := b"\x1f\x43\xb6\x75")
    unknown = b"\x01" + b"\xff" * 7
    return head + b"".join(name + unknown + each[9 - each[0].bit_length() :] for each in clusters)


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_is_cut_short_is_refused(name):
    data = WHOLE[name]()
    for whole in data, data + bytes(2000), data + b"\r\n", data + b"a trailer that a phone adds":
        assert Clip(whole).frame_count == 20
    for part in 0.3, 0.5, 0.9:
        with pytest.raises(MediaError, match="cut short"):
            Clip(data[: int(part * len(data))])


@pytest.mark.parametrize("is_sized", [True, False])
def test_half_of_an_mp4_with_its_index_first_is_refused(tmp_path, is_sized):
    with (
        av.open(io.BytesIO(encoded(NOISE))) as source,
        av.open(path := tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as output,
    ):
        output.add_stream_from_template(source.streams[0])
        output.mux([packet for packet in source.demux() if packet.size])
    data = path.read_bytes()
    if not is_sized:  # the frames' box then reaches to the end of the file
        data = data[: data.index(b"mdat") - 4] + bytes(4) + data[data.index(b"mdat") :]
    assert Clip(data).frame_count == 20
    with pytest.raises(MediaError, match="cut short"):
        Clip(data[: len(data) * 3 // 4])


def test_a_download_that_has_zeros_for_its_second_half_is_refused():
    data = encoded(NOISE * 3, "libvpx", "webm")
    with pytest.raises(MediaError, match="cut short"):
        Clip(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_a_gif_without_its_trailer_is_whole():
    assert Clip(animation(numbered(5), "GIF")[:-1]).frame_count == 5


CODECS = [("libx264", "mp4"), ("libx265", "mp4"), ("libvpx", "webm"), ("libvpx-vp9", "webm")]


@pytest.mark.parametrize(("codec", "container"), CODECS)
def test_one_damaged_frame_costs_only_the_frames_that_depend_on_it(codec, container):
    options = {"g": "10", "keyint_min": "10", "sc_threshold": "0"}
    data = encoded(numbered(40), codec, container, options=options)
    for damaged in 0, 1, 10, 13, 30, 39:
        times, numbers = shown(with_zeroed_packets(data, [damaged]), 8)
        assert len(numbers) == 8
        due = [round(10 * time) for time in times]
        spared = [n for n in range(8) if not damaged - 4 <= due[n] < damaged // 10 * 10 + 10]
        assert [numbers[n] for n in spared] == [due[n] for n in spared]


@pytest.mark.parametrize(("codec", "container"), CODECS)
@pytest.mark.parametrize("damaged", [1, 5, 13])
def test_a_damaged_frame_after_the_only_key_frame_is_passed_over(codec, container, damaged):
    data = encoded(numbered(40), codec, container)
    if not codec.startswith("libvpx"):
        assert len(shown(with_zeroed_packets(data, [damaged]), 8)[1]) == 8
        return
    with pytest.raises(MediaError, match="damaged"):  # most of it would be noise
        shown(with_zeroed_packets(data, [damaged]), 8)
    assert shown(with_zeroed_packets(data, [29]), 8)[1] == [0, 6, 11, 17, 22, 28, 28, 28]


@pytest.mark.parametrize("container", ["mp4", "avi"])
def test_a_clip_with_intra_refresh_shows_the_frames_that_are_due(container):
    options = {"x264-params": "keyint=25:intra-refresh=1:scenecut=0", "tune": "zerolatency"}
    frames = [frame.crop((0, 0, 640, 64)) for frame in numbered(250)]
    data = encoded(frames, "libx264", container, options=options)
    assert shown(data, 4)[1] == [0, 83, 166, 249]


@pytest.mark.parametrize(("codec", "container"), CODECS)
@pytest.mark.parametrize("damaged", [range(5, 40), range(35), [n for n in range(40) if n % 10]])
def test_a_mostly_damaged_clip_is_refused(codec, container, damaged):
    data = encoded(numbered(40), codec, container, gop_size=10)
    with pytest.raises(MediaError, match="damaged"):
        shown(with_zeroed_packets(data, damaged), 8)


# Cost


def test_a_small_gif_with_a_huge_canvas_is_refused_before_decoding():
    with pytest.raises(MediaError, match="too many frames for its size"):
        Clip(blank_gif((8192, 4352), 14_000)).sample(2)


def test_an_index_that_claims_millions_of_frames_is_refused_before_it_is_built():
    data = bytearray(encoded(numbered(1), "mpeg4"))
    struct.pack_into(">II", data, data.rindex(b"stsz") + 8, 1, 50_000_000)
    with pytest.raises(MediaError, match="more than 3,000,000 packets"):
        Clip(bytes(data))


def test_the_samples_of_uncompressed_sound_are_not_counted_as_packets():
    file = io.BytesIO()
    with av.open(io.BytesIO(encoded(NOISE))) as source, av.open(file, "w", "mov") as output:
        output.add_stream_from_template(source.streams[0])
        sound = output.add_stream("pcm_s16le", 48_000, layout="mono")
        output.mux([packet for packet in source.demux() if packet.size])
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.int16), "s16", "mono")
        silence.sample_rate = 48_000
        for second in range(70):
            silence.pts = 48_000 * second
            output.mux(sound.encode(silence))
    assert Clip(file.getvalue()).seconds == pytest.approx(2, abs=0.01)


def test_the_frames_of_a_gif_without_delays_are_all_read():
    assert shown(animation(numbered(3), "GIF", 0), 3) == (pytest.approx([0, 0.1, 0.2]), [0, 1, 2])


@pytest.mark.parametrize("kind", ["mp4", "WEBP"])
def test_indexing_and_decoding_have_a_deadline(monkeypatch, kind):
    data = encoded(numbered(20)) if kind == "mp4" else animation(numbered(20), kind)
    clock = iter(range(10**6))
    monkeypatch.setattr(video_limits.time, "thread_time", lambda: next(clock) * step)
    step = 0
    clip = Clip(data)
    step = 2
    with pytest.raises(MediaError, match="more than 20 s"):
        list(clip.frames(clip.sample(2)))
    with pytest.raises(MediaError, match="more than 20 s"):
        Clip(data)


def test_a_cancelled_request_stops_the_indexing():
    data, checks = encoded(numbered(200), "mpeg4"), []

    def check():
        checks.append(None)
        if len(checks) == 100:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        Clip(data, check)


MEASURE = """
import sys
from pathlib import Path
import vlm_server.prompt.media.video_reader
from vlm_server.prompt.media.video import Clip

def status(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

data = sys.stdin.buffer.read()
before = status("VmRSS:")
clip = Clip(data)
for frame in clip.frames(clip.sample(6)):
    pass
print(status("VmHWM:") - before, clip.decode_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["h264", "GIF", "WEBP"])
def test_decode_bytes_is_above_the_peak_and_near_it(kind):
    if kind == "h264":
        options = {"preset": "ultrafast", "x264-params": "ref=16"}
        data = encoded([numbered_frame(0, (1920, 1080))] * 24, options=options)
    elif kind == "GIF":
        data = animation([Image.new("P", (3000, 3000), (n * 50, 0, 0)) for n in range(3)], kind)
    else:
        frames = [Image.new("RGBA", (2000, 2000), (n * 50, 0, 0, 99)) for n in range(3)]
        data = animation(frames, kind, lossless=True, method=0)
    command = [sys.executable, "-c", MEASURE]
    peak, estimate = map(int, subprocess.check_output(command, input=data).split())
    assert peak < estimate < 3 * peak


# Telling files apart


def test_clips_animations_and_stills_are_told_apart():
    mov = encoded(numbered(2), container="mov")
    old_mov = mov.replace(b"ftyp", b"free", 1)
    clips = [encoded(numbered(2), "mpeg4", kind) for kind in ("mp4", "3g2", "matroska", "avi")]
    for data in *clips, mov, old_mov:
        assert (is_clip(data), is_animation(data), Clip(data).frame_count) == (True, False, 2)
    for kind in ANIMATIONS:
        data = animation(numbered(2), kind)
        assert (is_clip(data), is_animation(data), Clip(data).frame_count) == (False, True, 2)
    stills = [saved(picture(64, 64), kind) for kind in (*ANIMATIONS, "JPEG")]
    heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
    for data in *stills, heic, b"The free text", b"GIF89a", b"", None:
        assert (is_clip(data), is_animation(data)) == (False, False)


def test_the_stand_in_of_an_animated_png_is_not_shown():
    data = animation(numbered(4), "PNG", default_image=True)
    assert shown(data, 3)[1] == [1, 2, 3]
