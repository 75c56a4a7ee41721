"""Qwen3-MoE, the text model with a mixture of experts."""

from typing import Any

from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import attention_biases, text_config
from vlm_server.text_decoder.qwen3_moe_config import Qwen3MoeConfig
from vlm_server.text_decoder.rotary import MRope

DEFAULTS: dict[str, Any] = {  # transformers' values for the keys that a config leaves out
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


def describe(checkpoint: Checkpoint) -> Architecture:
    return Architecture(decoder_config(checkpoint.json("config.json"), prefix="model"))


def decoder_config(
    config: dict[str, Any],
    prefix: str,
    defaults: dict[str, Any] = DEFAULTS,
    mrope: MRope | None = None,
) -> Qwen3MoeConfig:
    """Reads the decoder from a whole config.json, which may be a vision-language model's."""
    text = text_config(config, defaults)
    # transformers 5 saves `num_experts` under the name `num_local_experts`.
    num_experts = text.get("num_local_experts", text["num_experts"])
    top_k = text["num_experts_per_tok"]
    if num_experts and not 0 < top_k <= num_experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, and there are {num_experts} experts")
    return Qwen3MoeConfig.parse(
        text,
        prefix=prefix,
        tied=text["tie_word_embeddings"],
        mrope=mrope,
        biased_layers=attention_biases(text),
        model_class="vlm_server.text_decoder.qwen3_moe:Qwen3MoeDecoder",
        moe_layers=_moe_layers(text) if num_experts else (),
        moe_intermediate_size=text["moe_intermediate_size"],
        num_experts=num_experts,
        experts_per_token=top_k,
        norm_topk_prob=bool(text["norm_topk_prob"]),
    )


def _moe_layers(text: dict[str, Any]) -> tuple[int, ...]:
    """Lists every `decoder_sparse_step`-th layer that is not among `mlp_only_layers`."""
    step, dense = text.get("decoder_sparse_step", 1), text.get("mlp_only_layers") or ()
    if step < 1:
        raise ValueError(f"decoder_sparse_step is {step}, and must be at least 1")
    return tuple(n for n in range(step - 1, text["num_hidden_layers"], step) if n not in dense)
