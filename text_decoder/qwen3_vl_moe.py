"""Qwen3-VL-MoE's decoder."""

from vlm_server.text_decoder.qwen3_moe import Qwen3MoeDecoder
from vlm_server.text_decoder.qwen3_vl import Qwen3VLDecoder


class Qwen3VLMoeDecoder(Qwen3MoeDecoder, Qwen3VLDecoder):
    """Runs Qwen3-VL's forward pass over Qwen3-MoE's layers."""
