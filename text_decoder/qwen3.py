"""Qwen3's decoder: Llama's, with an RMSNorm on each query head and each key head."""

from dataclasses import replace

from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.blocks import Attention
from vlm_server.text_decoder.llama import LlamaDecoder


class Qwen3Decoder(LlamaDecoder):
    def read_attention(self, weights: WeightReader, index: int) -> Attention:
        attention = super().read_attention(weights, index)
        name, eps = f"{self.layer_name(index)}.self_attn", self.config.norm_eps
        qk_norms = weights.norm(f"{name}.q_norm", eps), weights.norm(f"{name}.k_norm", eps)
        return replace(attention, qk_norms=qk_norms)
