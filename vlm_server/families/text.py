"""The family of any text model that has Llama's layers.

Another package can add such a model type by naming this `describe` in an entry point.
"""

from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import text_config
from vlm_server.text_decoder.config import DecoderConfig


def describe(checkpoint: Checkpoint) -> Architecture:
    """Reads the config as a Llama's, whatever its model type.

    The model type's defaults are unknown, so the config must give every size. Layers get a bias
    wherever the checkpoint stores one.
    """
    text = text_config(checkpoint.json("config.json"), defaults={})
    return Architecture(DecoderConfig.parse(text, prefix="model", tied=text["tie_word_embeddings"]))
