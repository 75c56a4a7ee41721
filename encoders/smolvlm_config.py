"""The sizes of SmolVLM's vision tower."""

import math
from dataclasses import dataclass
from typing import ClassVar

from vlm_server.encoders.config import (
    MlpActivation,
    VisionConfig,
    block_spec,
    patch_embedding_spec,
)
from vlm_server.kernels.specs import MatrixSpec, ModelSpec, WeightFormat


@dataclass(frozen=True, kw_only=True)
class SmolVLMVisionConfig(VisionConfig):
    model_class: ClassVar[str] = "vlm_server.encoders.smolvlm:SmolVLMEncoder"

    activation: MlpActivation
    patches_per_tile: int

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        table = MatrixSpec("embedding", self.patches_per_tile, self.hidden_size, uses_per_row=0)
        outputs, uses = math.ceil(self.out_hidden_size / tp_size), self.merge_size**-2
        connector = MatrixSpec("merger", outputs, self.merged_size, uses_per_row=uses)
        return ModelSpec(
            (block_spec(self, tp_size, weight_format),) * self.num_layers,
            (patch_embedding_spec(self), table, connector),
        )
