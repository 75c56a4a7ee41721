"""Videos that are cut short, damaged or costly."""

import io
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from chats import picture, saved
from files import numbered_frame
from videos import (
    ANIMATIONS,
    FRAGMENTED,
    LIVE,
    animation,
    blank_gif,
    encoded,
    numbered,
    shown,
    with_zeroed_packets,
)
from vlm_server.prompt.media import video_limits
from vlm_server.prompt.media.containers import is_animation, is_video
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.video import Video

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
        assert Video(whole).frame_count == 20
    for part in 0.3, 0.5, 0.9:
        with pytest.raises(MediaError, match="cut short"):
            Video(data[: int(part * len(data))])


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
    assert Video(data).frame_count == 20
    with pytest.raises(MediaError, match="cut short"):
        Video(data[: len(data) * 3 // 4])


def test_a_download_that_has_zeros_for_its_second_half_is_refused():
    data = encoded(NOISE * 3, "libvpx", "webm")
    with pytest.raises(MediaError, match="cut short"):
        Video(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_a_gif_without_its_trailer_is_whole():
    assert Video(animation(numbered(5), "GIF")[:-1]).frame_count == 5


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
def test_a_video_with_intra_refresh_shows_the_frames_that_are_due(container):
    options = {"x264-params": "keyint=25:intra-refresh=1:scenecut=0", "tune": "zerolatency"}
    frames = [frame.crop((0, 0, 640, 64)) for frame in numbered(250)]
    data = encoded(frames, "libx264", container, options=options)
    assert shown(data, 4)[1] == [0, 83, 166, 249]


@pytest.mark.parametrize(("codec", "container"), CODECS)
@pytest.mark.parametrize("damaged", [range(5, 40), range(35), [n for n in range(40) if n % 10]])
def test_a_mostly_damaged_video_is_refused(codec, container, damaged):
    data = encoded(numbered(40), codec, container, gop_size=10)
    with pytest.raises(MediaError, match="damaged"):
        shown(with_zeroed_packets(data, damaged), 8)


# Cost


def test_a_small_gif_with_a_huge_canvas_is_refused_before_decoding():
    with pytest.raises(MediaError, match="too many frames for its size"):
        Video(blank_gif((8192, 4352), 14_000)).sample(2)


def test_an_animation_of_very_many_tiny_frames_is_refused():
    with pytest.raises(MediaError, match="more than 50,000 frames"):
        Video(blank_gif((8, 8), 50_001))


def test_an_index_that_claims_millions_of_frames_is_refused_before_it_is_built():
    data = bytearray(encoded(numbered(1), "mpeg4"))
    struct.pack_into(">II", data, data.rindex(b"stsz") + 8, 1, 50_000_000)
    with pytest.raises(MediaError, match="more than 3,000,000 packets"):
        Video(bytes(data))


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
    assert Video(file.getvalue()).seconds == pytest.approx(2, abs=0.01)


def test_the_frames_of_a_gif_without_delays_are_all_read():
    assert shown(animation(numbered(3), "GIF", 0), 3) == (pytest.approx([0, 0.1, 0.2]), [0, 1, 2])


@pytest.mark.parametrize("kind", ["mp4", "WEBP"])
def test_indexing_and_decoding_have_a_deadline(monkeypatch, kind):
    data = encoded(numbered(20)) if kind == "mp4" else animation(numbered(20), kind)
    clock = iter(range(10**6))
    monkeypatch.setattr(video_limits.time, "thread_time", lambda: next(clock) * step)
    step = 0
    video = Video(data)
    step = 2
    with pytest.raises(MediaError, match="more than 20 s"):
        list(video.frames(video.sample(2)))
    with pytest.raises(MediaError, match="more than 20 s"):
        Video(data)


def test_a_cancelled_request_stops_the_indexing():
    data, checks = encoded(numbered(200), "mpeg4"), []

    def check():
        checks.append(None)
        if len(checks) == 100:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        Video(data, check)


MEASURE = """
import sys
from pathlib import Path
import vlm_server.prompt.media.video_reader
from vlm_server.prompt.media.video import Video

def status(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

data = sys.stdin.buffer.read()
before = status("VmRSS:")
video = Video(data)
for frame in video.frames(video.sample(6)):
    pass
print(status("VmHWM:") - before, video.decode_bytes)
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


def test_videos_animations_and_stills_are_told_apart():
    mov = encoded(numbered(2), container="mov")
    old_mov = mov.replace(b"ftyp", b"free", 1)
    videos = [encoded(numbered(2), "mpeg4", kind) for kind in ("mp4", "3g2", "matroska", "avi")]
    for data in *videos, mov, old_mov:
        assert (is_video(data), is_animation(data), Video(data).frame_count) == (True, False, 2)
    for kind in ANIMATIONS:
        data = animation(numbered(2), kind)
        assert (is_video(data), is_animation(data), Video(data).frame_count) == (False, True, 2)
    stills = [saved(picture(64, 64), kind) for kind in (*ANIMATIONS, "JPEG")]
    heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
    for data in *stills, heic, b"The free text", b"GIF89a", b"", None:
        assert (is_video(data), is_animation(data)) == (False, False)


def test_the_fallback_image_of_an_animated_png_is_not_shown():
    data = animation(numbered(4), "PNG", default_image=True)
    assert shown(data, 3)[1] == [1, 2, 3]
