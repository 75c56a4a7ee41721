"""The sizes of Qwen3-VL's vision tower."""

from dataclasses import dataclass
from typing import ClassVar

from vlm_server.encoders.config import (
    MlpActivation,
    VisionConfig,
    block_spec,
    mlp_merger_spec,
    patch_embedding_spec,
)
from vlm_server.kernels.specs import MatrixSpec, ModelSpec, WeightFormat


@dataclass(frozen=True, kw_only=True)
class Qwen3VLVisionConfig(VisionConfig):
    model_class: ClassVar[str] = "vlm_server.encoders.qwen3_vl:Qwen3VLEncoder"

    activation: MlpActivation
    rope_theta: float
    position_table_side: int
    deepstack_indexes: tuple[int, ...]  # item n is the block that feeds deepstack merger n

    @property
    def deepstack_blocks(self) -> list[int]:
        """The blocks that have a deepstack merger, in the order the decoder adds their features."""
        return [block for block in range(self.num_layers) if block in self.deepstack_indexes]

    @property
    def num_feature_maps(self) -> int:
        return 1 + len(self.deepstack_blocks)

    @property
    def num_stages(self) -> int:
        return 4 if self.deepstack_blocks else 3

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        table = MatrixSpec(
            "embedding", self.position_table_side**2, self.hidden_size, uses_per_row=0
        )
        mergers = mlp_merger_spec(self, tp_size) * self.num_feature_maps
        return ModelSpec(
            (block_spec(self, tp_size, weight_format),) * self.num_layers,
            (patch_embedding_spec(self), table, *mergers),
        )
