"""Decodes chosen frames of a video file with FFmpeg, and skips damaged ones."""

import contextlib
import heapq
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.codec.context import Flags
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL.Image import Image

from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.video_display import Display, has_alpha
from vlm_server.prompt.media.video_index import opened, packets, read_index
from vlm_server.prompt.media.video_limits import MAX_FRAME_PIXELS, check_frame_size
from vlm_server.prompt.media.video_memory import (
    FrameSizes,
    decoder_bytes,
    padded_pixels,
)

MOSTLY_DAMAGED = "the video is damaged: most of its frames cannot be decoded"
NEAR_FRAMES = 4  # an undecodable frame counts as lost unless a decoded frame is closer than this
# These codecs cannot conceal a lost frame, so the frames after it are noise until a key frame.
FRAGILE_CODECS = ("vp8", "vp9")
ALPHA_ID = (1).to_bytes(8)  # begins the side data in which WebM keeps a frame's opacity


class Decoded(NamedTuple):
    number: int
    frame: Any
    alpha: Any


class VideoReader:
    def __init__(self, data: bytes, check: Callable[[], None]) -> None:
        self._data, self._check = data, check
        with opened(data) as stream:
            sizes = FrameSizes(stream.codec_context)
            self._index = read_index(data, stream, check, sizes.add_key_frame)
        self.timeline = self._index.timeline
        with opened(data) as stream:
            decoder = stream.codec_context
            if decoder.codec_tag in ("dvh1", "dvhe"):
                raise MediaError("Dolby Vision without an HDR10 or HLG layer is not supported")
            check_frame_size(decoder.width or 1, decoder.height or 1)
            self.first, frame = self._first_frame(stream)
            sizes.add(frame.width, frame.height)
            self._largest = sizes.largest
            tags = {name.lower(): value for name, value in stream.metadata.items()}
            self._has_alpha_stream = tags.get("alpha_mode") == "1"
            # AVI has no presentation times. With B-frames, a frame is therefore found by decoding
            # from the start and counting.
            self._counts_frames = stream.container.format.name == "avi" and decoder.has_b_frames
            stretch = float(stream.sample_aspect_ratio or decoder.sample_aspect_ratio or 1)
            is_transparent = self._has_alpha_stream or has_alpha(frame.format)
            self._display = Display(self._largest, stretch, frame, is_transparent)
            frames = self.timeline.frame_count + self._index.hidden_frames
            bytes_per_decoder = decoder_bytes(decoder, frame.format, self._largest, frames)
        self.size = self._display.size
        self.peak_bytes = (
            bytes_per_decoder * (1 + self._has_alpha_stream) + self._display.peak_bytes
        )
        self.peak_bytes += self._index.demuxer_bytes

    def decoded_pixels(self, wanted: NDArray[np.int64]) -> int:
        """The pixels of all the frames that must be decoded to reach the wanted ones."""
        keys = self._index.timestamps.searchsorted(
            self._index.key_timestamps[self._keys_for(wanted)]
        )
        frames = (wanted + 1 - np.maximum(keys, [0, *wanted[:-1] + 1])).clip(0).sum()
        return int(frames) * self._largest[0] * self._largest[1]

    def images(self, wanted: NDArray[np.int64]) -> Iterator[Image]:
        """Yields the frames whose indices are in `wanted`, which must be sorted and distinct.

        A frame that cannot be decoded is replaced by an earlier one, or else by the next one.
        """
        starts, scaler = self._index.key_packets[self._keys_for(wanted)], VideoReformatter()
        with opened(self._data) as stream:
            decoder = Decoder(stream, padded_pixels(self._largest), self._has_alpha_stream)
            decoded = decoder.run(
                packets(stream, self._check), self._index.timestamps, self._counts_frames
            )
            shown, ahead, lost = None, None, 0
            for count, (number, start) in enumerate(zip(wanted, starts, strict=True), 1):
                decoder.skip_to = start
                while ahead := ahead or next(decoded, None):
                    if ahead.number > number:
                        break
                    if ahead.number > number - NEAR_FRAMES:
                        shown = ahead
                    ahead = None
                    if shown and shown.number == number:
                        break
                shown = shown or ahead
                lost += shown is None or abs(shown.number - number) >= NEAR_FRAMES
                is_last = count == len(wanted)
                if not shown or 2 * lost > len(wanted) or (is_last and decoder.is_mostly_damaged):
                    raise MediaError(MOSTLY_DAMAGED)
                yield self._display.image(shown.frame, shown.alpha, scaler)

    def _keys_for(self, wanted: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._counts_frames:
            wanted = np.full_like(wanted, self.first)
        return self._index.key_before(wanted)

    def _first_frame(self, stream: Any) -> tuple[int, Any]:
        """The first key frame that can be decoded, and its number."""
        decoder, keys = stream.codec_context, set(self._index.key_packets.tolist())
        _configure(decoder, MAX_FRAME_PIXELS * 9 // 8)  # with room for padding
        # Accept incomplete frames: with intra refresh, a key frame holds only part of a picture.
        decoder.flags |= Flags.output_corrupt
        for packet_index, packet in enumerate(packets(stream, self._check)):
            if packet_index not in keys:
                continue
            number = int(self._index.timestamps.searchsorted(packet.pts))
            if 2 * number > self.timeline.frame_count:
                break
            if packet.is_discard:  # it is before a trimmed MP4's start, and would give no frame
                packet = av.Packet(bytes(packet))
            with contextlib.suppress(av.FFmpegError):
                if frames := decoder.decode(packet) or decoder.decode(None):
                    return number, frames[0]
            decoder.flush_buffers()
        raise MediaError("the video is damaged: no key frame in its first half can be decoded")


class Decoder:
    """One pass over a stream's packets."""

    def __init__(self, stream: Any, max_pixels: int, has_alpha_stream: bool) -> None:
        self.skip_to = 0  # the packets before this one are not needed any more
        self._sent = self._damaged = 0
        self._colour = _configure(stream.codec_context, max_pixels)
        self._alpha = None
        if has_alpha_stream:  # FFmpeg's VP8 and VP9 decoders ignore alpha, so decode it separately
            self._alpha = _configure(av.CodecContext.create(self._colour.name, "r"), max_pixels)

    @property
    def is_mostly_damaged(self) -> bool:
        return 2 * self._damaged > self._sent

    def run(
        self, source: Iterator[Any], timestamps: NDArray[np.int64], counts_frames: bool
    ) -> Iterator[Decoded]:
        waiting: list[int] = []  # the timestamps of the packets whose frames have not come out
        awaits_key_frame = False
        for packet in self._needed(source):
            if awaits_key_frame and packet is not None and not packet.is_keyframe:
                continue
            try:
                frames = self._colour.decode(packet)
            except av.FFmpegError:
                self._damaged += 1
                awaits_key_frame = self._colour.name in FRAGILE_CODECS
                # From here on, frames that refer to the lost one are shown as well as they can be.
                self._colour.flags |= Flags.output_corrupt
                continue
            alpha, awaits_key_frame = self._opacity(packet), False
            if counts_frames and packet is not None:
                heapq.heappush(waiting, packet.pts)
            while frames:
                while frames[0].key_frame and waiting and waiting[0] < frames[0].pts:
                    heapq.heappop(waiting)  # its frame was lost
                timestamp = heapq.heappop(waiting) if waiting else frames[0].pts
                # Ignore HEVC's flag, which is also set on intact frames that refer to damaged ones.
                self._damaged += frames[0].is_corrupt and self._colour.name != "hevc"
                yield Decoded(int(timestamps.searchsorted(timestamp)), frames.pop(0), alpha)

    def _needed(self, source: Iterator[Any]) -> Iterator[Any]:
        """Yields the packets from `skip_to` on, and then None, which drains the decoder."""
        has_skipped = False
        for packet_index, packet in enumerate(source):
            if packet_index < self.skip_to:
                has_skipped = True
                continue
            if has_skipped:
                self._colour.flush_buffers()
                has_skipped = False
            self._sent += 1
            yield packet
        yield None

    def _opacity(self, packet: Any) -> Any:
        if self._alpha is None or packet is None:
            return None
        extra = bytes(packet.get_sidedata("matroska_block_additional") or b"")
        with contextlib.suppress(av.FFmpegError):
            if extra.startswith(ALPHA_ID):
                return next(iter(self._alpha.decode(av.Packet(extra[len(ALPHA_ID) :]))), None)
        return None


def _configure(decoder: Any, max_pixels: int) -> Any:
    decoder.thread_count = 1  # the deadline counts this thread, and the engine needs the cores
    decoder.options = {"max_pixels": str(max_pixels)}
    if decoder.name == "h264":  # unless strict, it guesses the reorder depth and may drop frames
        decoder.options["strict"] = "strict"
    return decoder
