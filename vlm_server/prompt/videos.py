"""Chooses a video's frames and lays them out, before they are decoded."""

import hashlib
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from PIL.Image import Image

from vlm_server.encoders.frame_sampling import TokenBudget, VideoInfo
from vlm_server.encoders.geometry import Geometry
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.frame_list import FrameList
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.isolation import Call
from vlm_server.prompt.media.video import Video
from vlm_server.prompt.media.video_timeline import Positions
from vlm_server.prompt.media_item import MediaItem, checked_layout
from vlm_server.prompt.messages import Attachment

# Seconds added to a sample time, so that a time at a frame's start does not select the frame before
# through rounding.
EPSILON = 1e-6


def video_item(
    attachment: Attachment, geometry: Geometry, tokens: int, budget: RequestBudget, call: Call
) -> MediaItem:
    """Lays out a video in about `tokens` tokens at most, or twice that with explicit options."""
    source: Any = attachment.source
    video: Video | FrameList
    if is_list := isinstance(source, tuple):
        options, fps = geometry.video_options, geometry.sampling.fps
        video = FrameList(source, options, fps, budget.raise_if_cancelled, call)
    elif not isinstance(source, bytes):
        raise MediaError("a video must be a URL, a file's bytes or a list of frames")
    elif geometry.video_options.frames_indices is not None:
        raise MediaError("frames_indices is not supported for a file, only for a list of frames")
    else:
        video = Video(source, budget.raise_if_cancelled)
    info = VideoInfo(video.size, video.seconds, video.frame_count, is_sampled=is_list)
    token_budget = TokenBudget(tokens, 2 * tokens)
    samples, seconds = _sample(video, info, geometry, token_budget)
    info = info._replace(sampled_seconds=seconds)
    # Remove floating-point error, so that each time equals index / fps exactly. The prompt shows
    # rounded timestamps, and the last bit decides whether 0.35 becomes 0.3 or 0.4.
    times = [float(Fraction(time).limit_denominator(100_000)) for time in video.times(samples)]
    layout = checked_layout(lambda: geometry.video_layout(info, times, token_budget))

    def views() -> Iterator[list[Image]]:
        return geometry.video_views(video.frames(samples), layout)

    files = _combined_digest(source if is_list else (source,))
    return MediaItem(
        attachment.param,
        "video" if "video" in geometry.markers else "image",
        layout,
        views,
        source_pixels=video.source_pixels if isinstance(video, FrameList) else 0,
        origin=files and (files, is_list, tuple(samples)),
        is_slow=True,
        decode_bytes=video.decode_bytes,
    )


def _sample(
    video: Video | FrameList, info: VideoInfo, geometry: Geometry, budget: TokenBudget
) -> tuple[Positions, float]:
    """Returns the frames to show, and the seconds that they cover.

    They are evenly spaced in time from `video_start` to `video_end`.
    """
    options, sampling = geometry.video_options, geometry.sampling
    is_cut = bool(options.video_start) or options.video_end is not None
    seconds = _duration(video)
    if not (is_cut or sampling.rounds_indices_down or options.do_sample_frames is False):
        return video.sample(_frames_wanted(info, geometry, budget)), seconds

    ends = video.sample(2)[[0, -1]]  # the first decodable frame and the last frame
    start, end = video.times(ends)
    frames = np.arange(ends[0], video.frame_count)
    starts = np.array(video.times(frames))
    if is_cut:
        start = max(start, options.video_start or 0)
        stop = min(video.seconds, np.inf if options.video_end is None else options.video_end)
        if start >= stop:
            raise MediaError(f"video_start and video_end select none of its {video.seconds:.2f} s")
        end, seconds = max(start, min(end, stop)), max(min(stop, seconds) - start, EPSILON)
        first, after = starts.searchsorted([start + EPSILON, end + EPSILON])
        frames, starts = frames[first - 1 : after], starts[first - 1 : after]
        info = info._replace(seconds=stop - start + EPSILON, frame_count=len(frames))
    elif margin := sampling.margin(video.seconds, options):
        start, end = start + margin, max(start + margin, min(end, round(video.seconds, 2) - margin))
    count = len(
        video.sample(_frames_wanted(info, geometry, budget))
    )  # this also checks the decoding's cost
    if count >= len(frames):
        if info.is_sampled and count > 1 and not (options.duration or options.total_num_frames):
            # The list may start late or skip frames. Its last frame lasts as long as the others.
            seconds = max(EPSILON, (starts[-1] - starts[0]) * count / (count - 1))
        return frames, seconds
    # Interpolate up to the end of the last frame, which may stay on screen for a long time.
    final = frames[-1:] + 1 - EPSILON
    moments = sampling.moments(starts, start, end, seconds, count) + EPSILON
    edges = np.append(starts, video.times(final))
    return np.asarray(np.interp(moments, edges, np.append(frames, final))), seconds


def _duration(video: Video | FrameList) -> float:
    """Returns the video's exact duration, without the 2 ms that `Video.seconds` adds."""
    if isinstance(video, FrameList):
        return video.seconds
    (seconds,) = video.times(np.array([video.frame_count], np.float64))
    # A container may round its times to milliseconds, which would hide an integer frame rate.
    rate = max(1, round(video.frame_count / max(seconds, EPSILON)))
    return video.frame_count / rate if abs(video.frame_count / rate - seconds) < 1e-3 else seconds


def _frames_wanted(info: VideoInfo, geometry: Geometry, budget: TokenBudget) -> int:
    try:
        return geometry.frames_wanted(info, budget)
    except ValueError as error:
        raise MediaError(error) from None


def _combined_digest(sources: tuple[bytes | Image, ...]) -> Hashable:
    """Returns one digest of all the files, or None if any source is an in-memory image."""
    digest = hashlib.sha256()
    for source in sources:
        if not isinstance(source, bytes):
            return None
        digest.update(hashlib.sha256(source).digest())
    return digest.digest()
