"""The config of Qwen3-MoE's decoder, without torch."""

import math
from dataclasses import dataclass

from vlm_server.kernels.specs import MatrixSpec, WeightFormat
from vlm_server.text_decoder.config import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(DecoderConfig):
    """A decoder in which some layers have a mixture of experts in place of the MLP."""

    moe_layers: tuple[int, ...]  # the indices of those layers
    moe_intermediate_size: int
    num_experts: int
    experts_per_token: int
    norm_topk_prob: bool  # the weights of a token's experts are scaled to a sum of 1

    def mlp_spec(
        self, index: int, tp_size: int, weight_format: WeightFormat
    ) -> tuple[MatrixSpec, ...]:
        if index not in self.moe_layers:
            return super().mlp_spec(index, tp_size, weight_format)
        size = math.ceil(self.moe_intermediate_size / tp_size)
        experts = self.num_experts, self.experts_per_token
        return (
            MatrixSpec("router", self.num_experts, self.hidden_size, "bf16"),
            MatrixSpec("mlp_up", 2 * size, self.hidden_size, weight_format, *experts),
            MatrixSpec("mlp_down", self.hidden_size, size, weight_format, *experts),
        )
