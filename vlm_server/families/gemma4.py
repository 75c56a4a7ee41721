"""Gemma 4: sliding and global layers, dense or with experts or per-layer inputs, and a tower."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import text_config
from vlm_server.families.gemma4_text import GLOBAL, SLIDING, decoder_config
from vlm_server.families.gemma4_vision import Gemma4VisionReference, describe_tower
from vlm_server.families.reference import INPUT, OUTPUT, Normal, Tap
from vlm_server.text_decoder.gemma4_config import Gemma4Config

CHAT_FORMAT = "vlm_server.chat_formats.gemma4:FORMAT"
SHRUNK_PER_LAYER_INPUT_SIZE = 32
# How `verify --random-weights` draws the tensors whose names end so.
DISTRIBUTIONS: dict[tuple[str, ...], Normal] = {
    ("q_norm.weight", "k_norm.weight"): Normal(0.3, 0.05),  # nothing else scales the scores
    ("router.scale",): Normal(16, 4),  # the router divides it by sqrt(hidden_size)
    ("layer_scalar", "per_expert_scale", "std_scale"): Normal(0.9, 0.1),
    ("std_bias", "position_embedding_table"): Normal(0, 0.5),
    ("input_min", "output_min"): Normal(-2, 0.2),
    ("input_max", "output_max"): Normal(2, 0.2),
}


class Gemma4Reference(Gemma4VisionReference):
    """Adds the decoder to what `verify` knows of the tower."""

    decoder: Gemma4Config
    processor_tokens: ClassVar[Mapping[str, str]] = {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "pad_token": "<pad>",
    }

    def decoder_taps(self) -> Iterator[Tap]:
        for name, layer in self._first_layers().items():
            yield Tap(f"{name} rotary angles", layer, "position_embeddings", is_rotary=True)
        yield Tap("embeddings", "layers.0", INPUT)
        for index in range(self.num_layers):
            is_tail = index in self.decoder.tail
            yield from (tap._replace(is_tail=is_tail) for tap in self.layer_taps(index))

    def layer_taps(self, index: int) -> Iterator[Tap]:
        name, layer = f"decoder layer {index}", f"layers.{index}"
        yield Tap(f"{name} attention", f"{layer}.pre_feedforward_layernorm", INPUT)
        if self.decoder.per_layer_input_size:
            yield Tap(f"{name} MLP", f"{layer}.per_layer_input_gate", INPUT)
            yield Tap(f"{name} per-layer input", layer, OUTPUT)
        else:
            yield Tap(f"{name} MLP", layer, OUTPUT)

    def window_mask_tap(self) -> Tap | None:
        layer = self._first_layers().get("sliding")
        return Tap("window mask", layer, "attention_mask") if layer else None

    def shrunk_text_config(self) -> dict[str, Any]:
        """Keeps two layers of each type. If any layers share KV, the second two do."""
        decoder = self.decoder
        sizes: dict[str, Any] = {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, GLOBAL] * 2,
            "num_kv_shared_layers": 2 if decoder.tail else 0,
        }
        if decoder.per_layer_input_size:
            sizes["hidden_size_per_layer_input"] = SHRUNK_PER_LAYER_INPUT_SIZE
        if "per_layer_config" in text_config(self.checkpoint.json("config.json"), {}):
            last = decoder.layer_types[-1]
            heads = {"head_dim": last.head_dim, "num_key_value_heads": last.num_kv_heads}
            sizes["per_layer_config"] = {"1": heads, "3": heads}
        return sizes

    def random_distribution(self, name: str) -> Normal | None:
        return next((normal for ends, normal in DISTRIBUTIONS.items() if name.endswith(ends)), None)

    def _first_layers(self) -> dict[str, str]:
        """Maps each layer type's name to the first layer that has it."""
        names = [layer_type.name for layer_type in self.decoder.layer_types]
        return {name: f"layers.{names.index(name)}" for name in names}


def describe(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.json("config.json")
    is_text_model = config["model_type"] == "gemma4_text"
    has_tower = not is_text_model and config.get("vision_config") is not None
    prefix = "model" if is_text_model else "model.language_model"
    decoder = decoder_config(config, prefix, has_tower)
    vision, geometry = (
        describe_tower(checkpoint, decoder.hidden_size) if has_tower else (None, None)
    )
    return Architecture(decoder, vision, geometry, Gemma4Reference, CHAT_FORMAT)
