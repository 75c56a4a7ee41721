"""Finds a decoder's keys in config.json, as transformers does."""

from typing import Any

ATTENTION_LAYERS: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")


def text_config(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Gives the decoder's keys: those in `text_config`, or at the top level if that is absent.

    A saved config may leave out any value that is its model type's default, so `defaults` fills
    those in. `tie_word_embeddings` counts at either level, and the top level comes first.
    """
    nested = config.get("text_config")
    text = defaults | (config if nested is None else nested)
    tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
    return text | {"tie_word_embeddings": bool(tied)}


def attention_biases(text: dict[str, Any]) -> tuple[str, ...]:
    """Names the layers that `attention_bias` gives a bias."""
    return ATTENTION_LAYERS if text.get("attention_bias") else ()


def parse_decoder(config: dict[str, Any], model_type: str, prefix: str) -> Any:
    """Transitional: goes once the vision families call each family's `decoder_config`."""
    from dataclasses import replace

    from vlm_server.families import llama, qwen2, qwen3, qwen3_moe
    from vlm_server.text_decoder.rotary import MRope

    if family := {"llama": llama, "qwen2": qwen2, "qwen3": qwen3}.get(model_type):
        return family.decoder_config(config, prefix)
    defaults = qwen3.DEFAULTS | {"max_position_embeddings": 128_000, "rope_theta": 500_000}
    mrope, models = MRope((24, 20, 20), interleaved=True), "vlm_server.text_decoder"
    if model_type == "qwen3_vl":
        decoder = qwen3.decoder_config(config, prefix, defaults, mrope)
        return replace(decoder, model_class=f"{models}.qwen3_vl:Qwen3VLDecoder")
    defaults |= {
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
    decoder = qwen3_moe.decoder_config(config, prefix, defaults, mrope)
    return replace(decoder, model_class=f"{models}.qwen3_vl_moe:Qwen3VLMoeDecoder")
