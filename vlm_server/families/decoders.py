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
