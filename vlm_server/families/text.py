"""Qwen3 and Llama: the decoder alone."""

from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.text_decoder.config import DecoderConfig


def describe(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.json("config.json")
    return Architecture(
        DecoderConfig.parse(
            config,
            prefix="model",
            tied=config.get("tie_word_embeddings", False),
            normalises_heads=config["model_type"] == "qwen3",
        )
    )
