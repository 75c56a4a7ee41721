"""Qwen3-VL-MoE: Qwen3-VL with experts in place of each of the decoder's MLPs."""

from dataclasses import replace

from vlm_server.families import qwen3_vl
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint

DEFAULTS = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}


def describe(checkpoint: Checkpoint) -> Architecture:
    dense = qwen3_vl.describe(checkpoint, "qwen3_vl_moe")
    text = DEFAULTS | checkpoint.json("config.json")["text_config"]
    if text.get("mlp_only_layers") or text.get("decoder_sparse_step", 1) != 1:
        keys = "mlp_only_layers, decoder_sparse_step"
        raise ValueError(f"a decoder with experts in only some layers ({keys}) is not supported")
    if text.get("norm_topk_prob") is False:
        raise ValueError("norm_topk_prob is false, but the chosen experts' weights always sum to 1")
    experts = text.get("num_local_experts") or text["num_experts"]
    if not 0 < (chosen := text["num_experts_per_tok"]) <= experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, and there are {experts} experts")
    sizes = {"intermediate_size": text["moe_intermediate_size"], "experts_per_token": chosen}
    return replace(dense, decoder=replace(dense.decoder, num_experts=experts, **sizes))
