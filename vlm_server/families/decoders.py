"""Reads a decoder's config as transformers does, with the defaults of its model type."""

from dataclasses import replace
from typing import Any

from vlm_server.text_decoder.config import ATTENTION_LAYERS, MLP_LAYERS, DecoderConfig

# Saved configs may leave out any value that is the default.
LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
QWEN3 = LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
}
QWEN3_VL = QWEN3 | {"max_position_embeddings": 128_000, "rope_theta": 500_000}
QWEN3_VL_MOE = QWEN3_VL | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": None,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": LLAMA,
    "qwen3": QWEN3,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL_MOE,
}
MROPE_SECTIONS = (24, 20, 20)


def parse_decoder(config: dict[str, Any], model_type: str, prefix: str) -> DecoderConfig:
    """`config` is the whole config.json, and `model_type` is the decoder's.

    A type from another package has no defaults here, and uses every bias that is stored.
    """
    text = DEFAULTS.get(model_type, {}) | config.get("text_config", config)
    tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
    has_mrope = model_type in ("qwen3_vl", "qwen3_vl_moe")
    decoder = DecoderConfig.parse(
        text, prefix=prefix, tied=bool(tied), qk_norm=has_mrope or model_type == "qwen3"
    )
    if model_type not in DEFAULTS:
        return decoder
    biased = ATTENTION_LAYERS if text.get("attention_bias") else ()
    biased += MLP_LAYERS if text.get("mlp_bias") and model_type == "llama" else ()
    sections = (decoder.mrope_sections or MROPE_SECTIONS) if has_mrope else None
    return replace(decoder, biased_layers=biased, mrope_sections=sections)
