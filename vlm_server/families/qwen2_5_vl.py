"""Qwen2.5-VL: a tower with windowed attention, on a Qwen2 decoder with contiguous M-RoPE."""

from dataclasses import replace
from typing import Any

from vlm_server.encoders.qwen2_5_vl_config import Qwen25VLVisionConfig
from vlm_server.encoders.qwen2_5_vl_geometry import Qwen25VLGeometry
from vlm_server.families import qwen2, towers
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.reference import Reference
from vlm_server.families.stored import tensor_names
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.text_decoder.rotary import MRope, rope_parameters

MROPE = MRope((16, 24, 24), interleaved=False)
# Saved configs may leave out the values that are transformers' defaults.
TEXT_DEFAULTS = qwen2.DEFAULTS | {
    "vocab_size": 152_064,
    "hidden_size": 8192,
    "intermediate_size": 29_568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000,
}
TOWER_DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "tokens_per_second": 4,
    "window_size": 112,
    "out_hidden_size": 3584,
    "fullatt_block_indexes": (7, 15, 23, 31),
}


class Qwen25VLReference(Reference):
    def video_processor_config(self) -> dict[str, Any]:
        """Adds our default frame rate, since transformers has none for this processor."""
        config = super().video_processor_config()
        return config | {"fps": None if config.get("num_frames") else config.get("fps") or 2}

    def shrunk_vision_config(self) -> dict[str, Any]:
        return {"depth": 3, "fullatt_block_indexes": [1]}


def describe(checkpoint: Checkpoint) -> Architecture:
    tower = towers.qwen_tower_config(checkpoint.json("config.json"), TOWER_DEFAULTS)
    images, videos = checkpoint.processor("image"), checkpoint.processor("video", optional=True)
    _check(tower)
    towers.check_qwen_processors(tower, images, videos)
    patch_size, merge_size = tower["patch_size"], tower["spatial_merge_size"]
    geometry = Qwen25VLGeometry.parse(images, videos, patch_size, merge_size)
    return Architecture(
        decoder_config(checkpoint),
        Qwen25VLVisionConfig(
            hidden_size=tower["hidden_size"],
            intermediate_size=tower["intermediate_size"],
            out_hidden_size=tower["out_hidden_size"],
            num_layers=tower["depth"],
            num_heads=tower["num_heads"],
            norm_eps=1e-6,
            patch_size=patch_size,
            temporal_patch_size=tower["temporal_patch_size"],
            merge_size=merge_size,
            image_normalization=towers.normalization(images, towers.OPENAI_CLIP),
            video_normalization=towers.normalization(videos or images, towers.OPENAI_CLIP),
            prefix=tower_prefix(checkpoint),
            rope_theta=rope_parameters(tower, ("default", "axial"))["rope_theta"],
            window_side=tower["window_size"] // (patch_size * merge_size),
            full_attention_blocks=tuple(tower["fullatt_block_indexes"]),
        ),
        replace(geometry, tokens_per_second=tower["tokens_per_second"]),
        reference=Qwen25VLReference,
        boxes_in_pixels=True,
    )


def decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    """Reads the decoder's config, from `text_config` or from the top level of config.json.

    The weight names start with `model` in older checkpoints, and else with `model.language_model`.
    """
    config = checkpoint.json("config.json")
    # For this model type, transformers ties the head if either level of the config says so.
    levels = config, config.get("text_config") or {}
    config |= {"tie_word_embeddings": any(level.get("tie_word_embeddings") for level in levels)}
    prefix = "model" if "model.norm.weight" in tensor_names(checkpoint) else "model.language_model"
    return qwen2.decoder_config(config, prefix, TEXT_DEFAULTS, MROPE)


def tower_prefix(checkpoint: Checkpoint) -> str:
    """Returns the prefix of the tower's weight names. Published checkpoints use the older one."""
    is_old = "visual.patch_embed.proj.weight" in tensor_names(checkpoint)
    return "visual" if is_old else "model.visual"


def _check(tower: dict[str, Any]) -> None:
    head_dim = tower["hidden_size"] // tower["num_heads"]
    towers.require(tower, "vision_config", in_channels=3, temporal_patch_size=2, head_dim=head_dim)
    if tower["hidden_act"] not in ("silu", "swish"):
        raise ValueError(f"hidden_act {tower['hidden_act']!r} in vision_config is not supported")
    if tower["window_size"] < (token_side := tower["patch_size"] * tower["spatial_merge_size"]):
        raise ValueError(f"window_size in vision_config is below a token's {token_side} pixels")
    if tower["tokens_per_second"] < 0:
        raise ValueError("tokens_per_second in vision_config must not be negative")
