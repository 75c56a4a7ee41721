"""Video files with uneven times, tags and damage."""

import io
import itertools
import struct
from fractions import Fraction

import av

from files import frame_number, numbered_frame, video_file
from vlm_server.prompt.media.video import Video

MILLISECOND = Fraction(1, 1000)
QUIET = {"libx265": {"x265-params": "log-level=none"}, "libvpx-vp9": {"cpu-used": "8"}}

LIVE = {"live": "1"}  # as a browser records: no duration, no cues and no size for the whole
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
ANIMATIONS = ["GIF", "WEBP", "PNG", "AVIF"]


def encoded(frames, codec="libx264", container="mp4", times=None, last=None, **more):
    """Like `video_file`, with each frame's time in seconds, kept to the millisecond.

    `more` may hold the container's `muxing`, the encoder's `options`, and its attributes.
    """

    def stamped(number, frame):
        if not isinstance(frame, av.VideoFrame):
            frame = av.VideoFrame.from_image(frame)
        frame.time_base = MILLISECOND
        frame.pts = round(1000 * times[number]) if times else 100 * number
        return frame

    muxing, options = more.pop("muxing", None), QUIET.get(codec, {}) | more.pop("options", {})
    tags = {"time_base": MILLISECOND, "pix_fmt": "gray" if codec == "gif" else "yuv420p"} | more
    timed = itertools.starmap(stamped, enumerate(frames))
    return video_file(timed, 10, container, codec, muxing, tags, last, **options)


def numbered(count, size=(96, 64)):
    return [numbered_frame(number, size) for number in range(count)]


def animation(frames, kind, delays=100, **options):
    file = io.BytesIO()
    frames[0].save(file, kind, save_all=True, append_images=frames[1:], duration=delays, **options)
    return file.getvalue()


def spliced(videos, container="matroska"):
    """Joins videos' packets into one stream, like a video call whose frame size changes."""
    file, number = io.BytesIO(), 0
    with av.open(file, "w", container) as output:
        for data in videos:
            with av.open(io.BytesIO(data)) as source:
                if not number:
                    stream = output.add_stream_from_template(source.streams[0], opaque=True)
                for packet in source.demux():
                    if packet.size:
                        packet.time_base, packet.stream = MILLISECOND, stream
                        packet.pts = packet.dts = 100 * number
                        packet.duration, number = 100, number + 1
                        output.mux(packet)
    return file.getvalue()


def with_zeroed_packets(data, numbers):
    spoiled = bytearray(data)
    with av.open(io.BytesIO(data)) as source:
        for number, packet in enumerate(source.demux()):
            if packet.size and number in numbers:
                start = data.index(bytes(packet), packet.pos)
                spoiled[start : start + packet.size] = bytes(packet.size)
    return bytes(spoiled)


def with_display_matrix(data, a, b, c, d):
    start = data.rindex(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return data[:start] + matrix + data[start + len(matrix) :]


def blank_gif(size, count):
    """Each frame draws one pixel of the canvas."""
    screen = struct.pack("<6sHHBBB6x", b"GIF89a", *size, 0x80, 0, 0)
    frame = struct.pack("<c4HB", b",", 0, 0, 1, 1, 0) + bytes([2, 2, 0x44, 1, 0])
    return screen + frame * count + b";"


def shown(data, count):
    """Samples `count` frames, and returns their times and their numbers."""
    video = Video(data)
    positions = video.sample(count)
    return video.times(positions), [frame_number(frame) for frame in video.frames(positions)]
