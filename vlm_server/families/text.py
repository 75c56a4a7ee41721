"""The family of any text model that has Llama's layers.

Another package can add such a model type by naming this `describe` in an entry point.
"""

from vlm_server.families import llama, qwen3
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import text_config
from vlm_server.text_decoder.config import DecoderConfig


def describe(checkpoint: Checkpoint) -> Architecture:
    """Reads Llama and Qwen3 as their families do, and any other model type as a Llama.

    The defaults of other model types are unknown, so their configs must give every size. Their
    layers get a bias wherever the checkpoint stores one.
    """
    config = checkpoint.json("config.json")
    if family := {"llama": llama, "qwen3": qwen3}.get(config["model_type"]):
        return Architecture(family.decoder_config(config, prefix="model"))
    text = text_config(config, defaults={})
    return Architecture(DecoderConfig.parse(text, prefix="model", tied=text["tie_word_embeddings"]))
