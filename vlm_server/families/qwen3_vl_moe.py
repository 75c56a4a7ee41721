"""Qwen3-VL-MoE: Qwen3-VL with experts in place of each of the decoder's MLPs."""

from dataclasses import replace

from vlm_server.families import qwen3_vl
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint) -> Architecture:
    dense, text = qwen3_vl.describe(checkpoint), checkpoint.json("config.json")["text_config"]
    if text.get("mlp_only_layers") or text.get("decoder_sparse_step", 1) != 1:
        raise ValueError("a decoder with experts in only some layers is not supported")
    experts = text.get("num_local_experts") or text["num_experts"]
    if not 0 < (chosen := text["num_experts_per_tok"]) <= experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, and there are {experts} experts")
    sizes = {"mlp_width": text["moe_intermediate_size"], "chosen_experts": chosen}
    return replace(dense, decoder=replace(dense.decoder, experts=experts, **sizes))
