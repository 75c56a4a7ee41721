"""The sizes of Qwen2-VL's vision tower."""

from dataclasses import dataclass
from typing import ClassVar

from vlm_server.encoders.config import (
    MlpActivation,
    VisionConfig,
    block_spec,
    mlp_merger_spec,
    patch_embedding_spec,
)
from vlm_server.kernels.specs import ModelSpec, WeightFormat


@dataclass(frozen=True, kw_only=True)
class Qwen2VLVisionConfig(VisionConfig):
    model_class: ClassVar[str] = "vlm_server.encoders.qwen2_vl:Qwen2VLEncoder"

    prefix: str  # the prefix of the tower's tensor names in the checkpoint
    activation: MlpActivation
    rope_theta: float

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        return ModelSpec(
            (block_spec(self, tp_size, weight_format),) * self.num_layers,
            (patch_embedding_spec(self), *mlp_merger_spec(self, tp_size)),
        )
