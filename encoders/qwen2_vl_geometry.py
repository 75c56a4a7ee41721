"""Qwen2-VL's geometry: the same as Qwen2.5-VL's, except that positions ignore the frame rate."""

from collections.abc import Sequence

from vlm_server.encoders.frame_sampling import VideoInfo
from vlm_server.encoders.qwen2_5_vl_geometry import Qwen25VLGeometry


class Qwen2VLGeometry(Qwen25VLGeometry):
    def _time_positions(self, video: VideoInfo, times: Sequence[float]) -> tuple[int, ...]:
        return tuple(range(len(times[::2])))
