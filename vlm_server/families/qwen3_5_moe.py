"""Qwen3.5-MoE: Qwen3.5 with routed experts and a shared expert in place of each MLP."""

from vlm_server.families import qwen3_5
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import text_config
from vlm_server.families.towers import require
from vlm_server.text_decoder.qwen3_5_config import Qwen35MoeConfig

DEFAULTS = qwen3_5.DEFAULTS | {  # transformers' values for the keys that a config leaves out
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def describe(checkpoint: Checkpoint) -> Architecture:
    text = text_config(checkpoint.json("config.json"), DEFAULTS)
    # transformers ignores these keys in this model type, and obeys them in Qwen3-MoE.
    require(text, "the decoder's config", norm_topk_prob=True, decoder_sparse_step=1)
    if text.get("mlp_only_layers"):
        raise ValueError("mlp_only_layers is not empty, but every layer of this model has experts")
    num_experts, top_k = text["num_experts"], text["num_experts_per_tok"]
    if not 0 < top_k <= num_experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, and there are {num_experts} experts")
    if (shared_size := text["shared_expert_intermediate_size"]) < 1:
        raise ValueError(f"shared_expert_intermediate_size is {shared_size}, and must be positive")
    decoder = qwen3_5.decoder_config(
        Qwen35MoeConfig,
        text | {"intermediate_size": shared_size},
        checkpoint,
        moe_layers=tuple(range(text["num_hidden_layers"])),
        moe_intermediate_size=text["moe_intermediate_size"],
        num_experts=num_experts,
        experts_per_token=top_k,
        norm_topk_prob=True,
    )
    return qwen3_5.architecture(decoder, checkpoint)
