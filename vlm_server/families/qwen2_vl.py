"""Qwen2-VL: a tower with full attention, and the same decoder and processors as Qwen2.5-VL."""

from typing import Any

from vlm_server.encoders.qwen2_vl_config import Qwen2VLVisionConfig
from vlm_server.encoders.qwen2_vl_geometry import Qwen2VLGeometry
from vlm_server.families import qwen2_5_vl, towers
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.text_decoder.rotary import rope_parameters

# Saved configs may leave out the values that are transformers' defaults.
TOWER_DEFAULTS = {
    "depth": 32,
    "embed_dim": 1280,
    "hidden_size": 3584,  # the width of the tower's output; its blocks have width `embed_dim`
    "hidden_act": "quick_gelu",
    "mlp_ratio": 4,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}


class Qwen2VLReference(qwen2_5_vl.Qwen25VLReference):
    vision_hidden_size_key = "embed_dim"
    vision_output_size_key = "hidden_size"

    def shrunk_vision_config(self) -> dict[str, Any]:
        return {}


def describe(checkpoint: Checkpoint) -> Architecture:
    tower = towers.qwen_tower_config(checkpoint.json("config.json"), TOWER_DEFAULTS)
    images, videos = checkpoint.processor("image"), checkpoint.processor("video", optional=True)
    head_dim = tower["embed_dim"] // tower["num_heads"]
    towers.require(tower, "vision_config", in_channels=3, temporal_patch_size=2, head_dim=head_dim)
    towers.check_qwen_processors(tower, images, videos)
    return Architecture(
        qwen2_5_vl.decoder_config(checkpoint),
        Qwen2VLVisionConfig(
            hidden_size=tower["embed_dim"],
            intermediate_size=int(tower["embed_dim"] * tower["mlp_ratio"]),
            out_hidden_size=tower["hidden_size"],
            num_layers=tower["depth"],
            num_heads=tower["num_heads"],
            norm_eps=1e-6,
            patch_size=tower["patch_size"],
            temporal_patch_size=tower["temporal_patch_size"],
            merge_size=tower["spatial_merge_size"],
            image_normalization=towers.normalization(images, towers.OPENAI_CLIP),
            video_normalization=towers.normalization(videos or images, towers.OPENAI_CLIP),
            prefix=qwen2_5_vl.tower_prefix(checkpoint),
            activation=towers.activation(tower),
            rope_theta=rope_parameters(tower, ("default", "axial"))["rope_theta"],
        ),
        Qwen2VLGeometry.parse(images, videos, tower["patch_size"], tower["spatial_merge_size"]),
        reference=Qwen2VLReference,
    )
