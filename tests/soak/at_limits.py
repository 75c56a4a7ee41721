"""Requests at each stated limit on media. Each function gives a message's parts."""

import base64
import io
import struct
from pathlib import Path

import av
import pillow_heif
from PIL import Image

from chats import data_url, document, picture, saved, video
from files import endless_pdf, numbered_frame, pdf, video_file

MIB = 1 << 20
SIDE = 16_000  # of a square with 256 million pixels
LARGEST_FRAME = 8192, 4352


def blank(mode, kind, size=(SIDE, SIDE), **options):
    return saved(Image.new(mode, size), kind, **options)


def heic(size):
    file = io.BytesIO()
    image = pillow_heif.from_pillow(Image.new("RGB", size))
    image.save(file, tile_size=1024, enc_params={"preset": "ultrafast"})
    return file.getvalue()


def bitmap(size):
    """A picture whose file has nearly `size` bytes."""
    side = int((size / 3) ** 0.5) - 4
    return blank("RGB", "BMP", (side, side))


def gif(size, frames):
    """Each frame changes one pixel of the canvas."""
    screen = b"GIF89a" + struct.pack("<HHBBB", *size, 0x80, 0, 0) + bytes(3) + b"\xff" * 3
    delay = struct.pack("<BBBBHBB", 0x21, 0xF9, 4, 4, 10, 0, 0)
    dot = struct.pack("<BHHHHB", 0x2C, 0, 0, 1, 1, 0) + bytes([2, 2, 0x4C, 1, 0])
    return screen + (delay + dot) * frames + b";"


def repeated_frame(count):
    """One key frame, stored `count` times."""
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(video_file([numbered_frame(0)]))) as one,
        av.open(file, "w", "mp4") as many,
    ):
        stream, first = many.add_stream_from_template(one.streams[0]), next(one.demux())
        frame = bytes(first)[-_last_unit(first) :]
        for number in range(count):
            packet = av.Packet(frame)
            packet.stream, packet.time_base, packet.is_keyframe = stream, first.time_base, True
            packet.pts = packet.dts = number * 400
            many.mux(packet)
    return file.getvalue()


def _last_unit(packet):
    """The size of an H.264 packet's picture, without the encoder's notes before it."""
    data, at = bytes(packet), 0
    while (size := 4 + int.from_bytes(data[at : at + 4])) + at < len(data):
        at += size
    return size


def served(folder, name, data):
    (path := Path(folder) / name).write_bytes(data)
    return path


def cases(folder, origin):
    """Returns the cases by name. Files go to `folder`, which is served at the URL `origin`."""
    photo = picture(1000, 750).resize((8064, 6048))
    large_frames = [Image.new("RGB", LARGEST_FRAME)] * 6
    small = {"max_pixels": 65_536}  # so that many fit the context
    return {
        "50-megapixel JPEG": lambda: [saved(photo, "JPEG")],
        "50-megapixel HEIC": lambda: [heic(photo.size)],
        "body": lambda: [bitmap(191 * MIB)],
        "body of escapes": lambda: [{"image_url": "data:image/png;base64," + "%" * (255 * MIB)}],
        "link": lambda: [{"image_url": f"{origin}/{served(folder, 'a', bitmap(256 * MIB)).name}"}],
        "local file": lambda: [{"image_url": served(folder, "b", bitmap(256 * MIB)).as_uri()}],
        "palette PNG": lambda: [blank("P", "PNG", transparency=b"\x80", bits=1)],
        "RGBA PNG": lambda: [blank("RGBA", "PNG", compress_level=1)],
        "RGBA PNG of 100 megapixels": lambda: [
            blank("RGBA", "PNG", (10_000,) * 2, compress_level=1)
        ],
        "longest side": lambda: [blank("L", "PNG", (65_535, 3900))],
        "colour profile": lambda: [blank("RGB", "PNG", (99, 99), icc_profile=bytes(8 * MIB - 9))],
        "JPEG": lambda: [blank("RGB", "JPEG")],
        "progressive JPEG": lambda: [blank("RGB", "JPEG", progressive=True)],
        "GIF": lambda: [blank("P", "GIF")],
        "WebP": lambda: [blank("RGB", "WEBP", lossless=True, method=0, quality=0)],
        "16-bit TIFF": lambda: [blank("I;16", "TIFF", compression="tiff_deflate")],
        "float TIFF": lambda: [blank("F", "TIFF", compression="tiff_deflate")],
        "AVIF": lambda: [blank("L", "AVIF", speed=10)],
        "HEIC": lambda: [heic((SIDE, SIDE))],
        "100 images": lambda: [
            {"image_url": data_url(saved(picture(1000, 750, n), "JPEG"))} | small
            for n in range(100)
        ],
        "6 billion pixels": lambda: [{"image_url": data_url(blank("L", "JPEG"))} | small] * 23,
        "100 pages": lambda: [document(pdf(*map(str, range(100)))) | small],
        "largest page": lambda: [document(pdf("Map", size=(14_400, 14_400)))],
        "endless page": lambda: [document(endless_pdf())],
        "4 videos of the largest frames": lambda: (
            [video(video_file(large_frames, preset="ultrafast"))] * 4
        ),
        "a million frames": lambda: [video(repeated_frame(1_000_000)) | small],
        "long GIF": lambda: [video(gif(LARGEST_FRAME, 14_000))],
        "GIF of 50,000 frames": lambda: [video(gif((64, 64), 50_000))],
        "768 listed frames": lambda: [
            {"video": [base64.b64encode(saved(picture(640, 360), "JPEG")).decode()] * 768}
        ],
        "overlong text": lambda: ["1," * 1_000_000],
    }
