"""Qwen3 and Llama: the decoder alone."""

from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import parse_decoder


def describe(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.json("config.json")
    return Architecture(parse_decoder(config, config["model_type"], prefix="model"))
