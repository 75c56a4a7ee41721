"""Qwen2's decoder: Llama's, with a bias on the queries, keys and values."""

from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.blocks import Attention
from vlm_server.text_decoder.llama import LlamaDecoder

QKV = "q_proj", "k_proj", "v_proj"


class Qwen2Decoder(LlamaDecoder):
    def read_attention(self, weights: WeightReader, index: int) -> Attention:
        for name in (f"{self.layer_name(index)}.self_attn.{part}.bias" for part in QKV):
            if not weights.has_tensor(name):
                raise ValueError(f"the checkpoint has no tensor named {name}")
        return super().read_attention(weights.with_biases_in(QKV), index)
