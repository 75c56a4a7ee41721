"""Qwen2 and Qwen2.5, the text models."""

from typing import Any

from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import text_config
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.text_decoder.rotary import MRope

DEFAULTS: dict[str, Any] = {  # transformers' values for the keys that a config leaves out
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 22_016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
}


def describe(checkpoint: Checkpoint) -> Architecture:
    return Architecture(decoder_config(checkpoint.json("config.json"), prefix="model"))


def decoder_config(
    config: dict[str, Any],
    prefix: str,
    defaults: dict[str, Any] = DEFAULTS,
    mrope: MRope | None = None,
) -> DecoderConfig:
    """Reads the decoder from a whole config.json, which may be a vision-language model's."""
    text = text_config(config, defaults)
    return DecoderConfig.parse(
        text,
        prefix=prefix,
        tied=text["tie_word_embeddings"],
        mrope=mrope,
        biased_layers=(),  # Qwen2Decoder adds its biases itself; config.json cannot change them
        model_class="vlm_server.text_decoder.qwen2:Qwen2Decoder",
    )
