"""The sizes of Qwen2.5-VL's vision tower."""

from dataclasses import dataclass
from typing import ClassVar

from vlm_server.encoders.config import (
    VisionConfig,
    block_spec,
    mlp_merger_spec,
    patch_embedding_spec,
)
from vlm_server.kernels.specs import ModelSpec, WeightFormat


@dataclass(frozen=True, kw_only=True)
class Qwen25VLVisionConfig(VisionConfig):
    model_class: ClassVar[str] = "vlm_server.encoders.qwen2_5_vl:Qwen25VLEncoder"

    prefix: str  # the prefix of the tower's tensor names in the checkpoint
    rope_theta: float
    window_side: int  # in tokens
    full_attention_blocks: tuple[int, ...]  # all other blocks attend within windows

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        full = block_spec(self, tp_size, weight_format, gated=True)
        window = (self.window_side * self.merge_size) ** 2
        windowed = block_spec(self, tp_size, weight_format, gated=True, window=window)
        is_full = (index in self.full_attention_blocks for index in range(self.num_layers))
        return ModelSpec(
            tuple(full if each else windowed for each in is_full),
            (patch_embedding_spec(self), *mlp_merger_spec(self, tp_size)),
        )
