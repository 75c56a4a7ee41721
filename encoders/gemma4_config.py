"""The sizes of Gemma 4's vision tower."""

from dataclasses import dataclass
from typing import ClassVar

from vlm_server.encoders.config import VisionConfig, block_spec, patch_embedding_spec
from vlm_server.kernels.specs import LayerSpec, MatrixSpec, ModelSpec, WeightFormat


@dataclass(frozen=True, kw_only=True)
class Gemma4VisionConfig(VisionConfig):
    model_class: ClassVar[str] = "vlm_server.encoders.gemma4:Gemma4Encoder"

    rope_theta: float
    position_table_rows: int  # for each of the two axes
    has_clamps: bool  # each projection of a block clamps its input and output to stored bounds
    standardizes: bool  # pooled patches are shifted by `std_bias` and scaled by `std_scale`

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        hidden = self.hidden_size
        table = MatrixSpec("embedding", 2 * self.position_table_rows, hidden, uses_per_row=0)
        merger = MatrixSpec(
            "merger", self.out_hidden_size, hidden, uses_per_row=self.merge_size**-2
        )
        return ModelSpec(
            (self._block_spec(tp_size, weight_format),) * self.num_layers,
            (patch_embedding_spec(self), table, merger),
        )

    def _block_spec(self, tp_size: int, weight_format: WeightFormat) -> LayerSpec:
        block = block_spec(self, tp_size, weight_format, gated=True)
        if not self.has_clamps:
            return block
        # Projections that clamp their common input differently cannot be stacked.
        qkv, output, gate_up, down = block.matrices
        third = qkv._replace(outputs=qkv.outputs // 3)
        half = gate_up._replace(outputs=gate_up.outputs // 2)
        matrices = third, third, third, output, half, half, down
        return block._replace(matrices=matrices, has_clamps=True)
