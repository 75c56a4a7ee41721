"""Qwen2-VL's geometry: the same as Qwen2.5-VL's, except that positions ignore the frame rate."""

from vlm_server.encoders.qwen2_5_vl_geometry import Qwen25VLGeometry


class Qwen2VLGeometry(Qwen25VLGeometry):
    def _time_positions(self, pairs: int, fps: float) -> tuple[int, ...]:
        return tuple(range(pairs))
