"""Qwen3-VL-MoE: Qwen3-VL with experts in place of each of the decoder's MLPs."""

from dataclasses import replace

from vlm_server.families import qwen3_moe, qwen3_vl
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint

# Saved configs may leave out the values that are transformers' defaults.
TEXT_DEFAULTS = qwen3_vl.TEXT_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": None,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
}


def describe(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.json("config.json")
    decoder = qwen3_moe.decoder_config(config, qwen3_vl.PREFIX, TEXT_DEFAULTS, qwen3_vl.MROPE)
    if not decoder.norm_topk_prob:
        raise ValueError("norm_topk_prob is false, but the chosen experts' weights always sum to 1")
    model_class = "vlm_server.text_decoder.qwen3_vl_moe:Qwen3VLMoeDecoder"
    return qwen3_vl.with_vision_tower(replace(decoder, model_class=model_class), checkpoint)
