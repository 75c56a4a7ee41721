"""Qwen3-MoE's decoder: Qwen3's, with a mixture of experts in place of some or all MLPs."""

from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.blocks import MixtureOfExperts
from vlm_server.text_decoder.llama import FeedForward
from vlm_server.text_decoder.qwen3 import Qwen3Decoder
from vlm_server.text_decoder.qwen3_moe_config import Qwen3MoeConfig


class Qwen3MoeDecoder(Qwen3Decoder):
    config: Qwen3MoeConfig

    def read_mlp(self, weights: WeightReader, index: int) -> FeedForward:
        config, layer = self.config, self.layer_name(index)
        if index not in config.moe_layers:
            return super().read_mlp(weights, index)
        return MixtureOfExperts.read(
            weights,
            f"{layer}.mlp",
            weights.norm(f"{layer}.post_attention_layernorm", config.norm_eps),
            num_experts=config.num_experts,
            top_k=config.experts_per_token,
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
        )
