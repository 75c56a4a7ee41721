"""Opens a video file with FFmpeg, and lists its frames without decoding them."""

import contextlib
import io
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from vlm_server.prompt.media.containers import CUT_SHORT
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.video_limits import check_frame_count
from vlm_server.prompt.media.video_timeline import Timeline

OPEN_OPTIONS = {
    # Only these formats are allowed: FFmpeg's playlist formats would open other files and links.
    "format_whitelist": "mov,matroska,avi",
    "protocol_whitelist": "none",
    "codec_whitelist": "none",  # otherwise opening decodes some frames of every stream
}
BYTES_PER_ENTRY = 128  # memory per frame index entry, counting FFmpeg's copy and ours
PROBED_BYTES = 5_000_000  # FFmpeg buffers this much while it opens a file
ZEROED_TAIL = bytes(1024)
H264_SLICE = re.compile(rb"\0\0\x01[\x01\x21\x41\x61\x25\x45\x65]")
MAX_LEADING_UNITS = 16  # NAL units searched for a slice; parameter sets and SEI come first


@dataclass
class Index:
    timestamps: NDArray[np.int64]  # the timestamps (pts) of the frames that are shown, sorted
    key_timestamps: NDArray[np.int64]  # the timestamps of the key frames, sorted
    key_packets: NDArray[np.int64]  # their indices among the stream's packets
    hidden_frames: int  # decoded but not shown, as before the start of a trimmed MP4
    demuxer_bytes: int  # an upper estimate of the memory that reading the packets takes
    timeline: Timeline

    def key_before(self, frames: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns, for each frame, the index of the key frame that its decoding starts from."""
        return (self.key_timestamps.searchsorted(self.timestamps[frames], "right") - 1).clip(0)


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[Any]:
    """Opens the file, and yields its main video stream."""
    try:
        container: Any = av.open(
            io.BytesIO(data), "r", container_options=OPEN_OPTIONS, metadata_errors="ignore"
        )
    except av.FFmpegError:
        raise MediaError("the data is not a whole MP4, MOV, WebM, MKV, AVI or GIF") from None
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise MediaError("the file holds no video, or is cut short")
        if stream.codec_context is None:
            raise MediaError("the video's codec is not supported")
        yield stream


def packets(stream: Any, check: Callable[[], None]) -> Iterator[Any]:
    """Yields the stream's packets, each with a `pts`. For AVI it is the decoding timestamp."""
    is_avi = stream.container.format.name == "avi"
    for packet in stream.container.demux():  # all streams, so that `check` runs often
        check()
        if packet.size and packet.stream_index == stream.index:
            if is_avi or packet.pts is None:
                packet.pts = packet.dts
            if packet.pts is not None:
                yield packet


def read_index(
    data: bytes, stream: Any, check: Callable[[], None], on_key: Callable[[Any], None]
) -> Index:
    """Lists a stream's frames. `on_key` is called with each key frame's packet."""
    timestamps, keys, largest = array("q"), array("q"), 0
    last, duration, codec = -np.inf, 0, stream.codec_context.name
    for number, packet in enumerate(packets(stream, check)):
        check_frame_count(number + 1)
        largest = max(largest, packet.size)
        if packet.is_keyframe and _has_key_header(packet, codec):
            on_key(packet)
            if codec != "h264" or not keys or _is_intra(packet, stream.codec_context.extradata):
                keys.extend((packet.pts, number))
        if not packet.is_discard:
            timestamps.append(packet.pts)
            if packet.pts >= last:
                last, duration = packet.pts, packet.duration or 0
    if not timestamps:
        raise MediaError("the video has no frames")
    ordered = np.sort(timestamps)
    ordered = ordered[np.append(True, np.diff(ordered) > 0)]
    key_table = np.array(keys or [ordered[0], 0], np.int64).reshape(-1, 2)
    key_table = key_table[key_table[:, 0].argsort(kind="stable")]

    tick = float(stream.time_base)
    end = (last + duration) * tick
    _check_end(data, stream, end)
    end = max(end, _stated_seconds(stream)) - ordered[0] * tick
    timeline = Timeline((ordered - ordered[0]) * tick, float(end))
    entries = sum(len(each.index_entries) for each in stream.container.streams)
    demuxer_bytes = (
        BYTES_PER_ENTRY * max(entries, number) + 4 * largest + min(len(data), PROBED_BYTES)
    )
    hidden_frames = number + 1 - len(ordered)
    return Index(ordered, key_table[:, 0], key_table[:, 1], hidden_frames, demuxer_bytes, timeline)


def _has_key_header(packet: Any, codec: str) -> bool:
    """Checks a VP8 or VP9 key frame's sync code. FFmpeg trusts one bit, which damage can set."""
    header = bytes(memoryview(packet)[:6])
    if codec == "vp8":
        return header[3:] == b"\x9d\x01\x2a"
    if codec == "vp9":  # in profile 3, the sync code is one bit further on
        return header[1:4] in (b"\x49\x83\x42", b"\x24\xc1\xa1", b"\xa4\xc1\xa1")
    return True


def _is_intra(packet: Any, extradata: bytes | None) -> bool:
    """Whether decoding can start at this H.264 key frame. With intra refresh it cannot."""
    data, at = memoryview(packet), 0
    if not extradata or extradata[0] != 1 or len(extradata) < 5:  # Annex B start codes
        first = H264_SLICE.search(data)
        return first is None or _is_intra_slice(data[first.end() - 1 :])
    width = 1 + (extradata[4] & 3)
    for _ in range(MAX_LEADING_UNITS):
        unit = data[at + width :]
        if len(unit) > 1 and unit[0] & 31 in (1, 5):
            return _is_intra_slice(unit)
        at += width + int.from_bytes(data[at : at + width])
    return True


def _is_intra_slice(unit: memoryview) -> bool:
    """Whether a NAL unit is an IDR slice, or a picture's first slice of type I (2 or 7)."""
    return len(unit) < 2 or unit[0] & 31 == 5 or unit[1] >> 4 == 0b1011 or unit[1] == 0b10001000


def _stated_seconds(stream: Any) -> float:
    """Returns the stream's duration according to the header, or 0 if it is unknown.

    Matroska's duration covers the whole file, so it is used only if there is no other stream.
    """
    if "matroska" in stream.container.format.name:
        is_alone = len(stream.container.streams) == 1
        return float(is_alone * (stream.container.duration or 0) / av.time_base)
    return float((stream.duration or 0) * stream.time_base)


def _check_end(data: bytes, stream: Any, end: float) -> None:
    """Refuses the files that are cut short although their outer structure is whole."""
    container = stream.container
    if "mov" in container.format.name:  # the index may name frames that are not there
        last = stream.index_entries[len(stream.index_entries) - 1]
        if last.pos + last.size > len(data):
            raise MediaError(CUT_SHORT)
    # An interrupted download may end in zeros, which demuxers skip without an error.
    elif data.endswith(ZEROED_TAIL) and (container.duration or 0) / av.time_base > end + 1:
        raise MediaError(CUT_SHORT)
