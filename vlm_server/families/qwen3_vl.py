"""Qwen3-VL: a tower with 2-D rotary positions and deepstack, on a Qwen3 decoder with M-RoPE."""

import math
from typing import Any

from PIL.Image import Resampling

from vlm_server.encoders.config import BlockNames, MergerNames, Normalization, VisionConfig
from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry
from vlm_server.families import towers
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import parse_decoder
from vlm_server.text_decoder.config import rope_parameters

# Saved configs may leave out the values that are transformers' defaults.
TOWER_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}
TOWER_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
OPENAI_CLIP = Normalization(  # the image processor's default
    (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)
BLOCK = BlockNames(
    prefix="model.visual.blocks.{}",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="norm2",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)


def describe(checkpoint: Checkpoint, model_type: str = "qwen3_vl") -> Architecture:
    config, images = checkpoint.json("config.json"), checkpoint.processor("image")
    tower = TOWER_DEFAULTS | config["vision_config"]
    tower |= {key: tower[alias] for alias, key in TOWER_ALIASES.items() if alias in tower}
    clips = checkpoint.processor("video", optional=True)
    _check(tower, images, clips)
    mean, std = towers.normalization(images, OPENAI_CLIP)
    # The decoder gets the features in the order of the blocks, whatever the order of the list.
    taps = tower["deepstack_visual_indexes"]
    deepstack = ((taps.index(block), block) for block in range(tower["depth"]) if block in taps)
    return Architecture(
        parse_decoder(config, model_type, prefix="model.language_model"),
        VisionConfig(
            hidden_size=tower["hidden_size"],
            intermediate_size=tower["intermediate_size"],
            out_hidden_size=tower["out_hidden_size"],
            num_layers=tower["depth"],
            num_heads=tower["num_heads"],
            norm_eps=1e-6,
            patch_size=tower["patch_size"],
            temporal_patch_size=tower["temporal_patch_size"],
            merge_size=tower["spatial_merge_size"],
            position_table_side=math.isqrt(tower["num_position_embeddings"]),
            rope_theta=rope_parameters(tower, ("default", "axial"))["rope_theta"],
            mean=mean,
            std=std,
            patch_embedding="model.visual.patch_embed.proj",
            position_table="model.visual.pos_embed",
            block_names=BLOCK,
            mergers=(
                _merger("merger", tower["depth"] - 1),
                *(_merger(f"deepstack_merger_list.{index}", block) for index, block in deepstack),
            ),
            activation=towers.activation(tower),
            layer_norms=True,
            clip_normalization=towers.normalization(clips or images, towers.HALVES),
        ),
        Qwen3VLGeometry.parse(images, clips, tower["patch_size"], tower["spatial_merge_size"]),
    )


def _check(tower: dict[str, Any], images: dict[str, Any], clips: dict[str, Any]) -> None:
    towers.require(tower, "vision_config", in_channels=3)
    for kind, processor in ("image", images), ("video", clips):
        towers.require(
            processor,
            f"the {kind} processor's config",
            do_resize=True,
            resample=Resampling.BICUBIC.value,
            patch_size=tower["patch_size"],
            merge_size=tower["spatial_merge_size"],
            temporal_patch_size=tower["temporal_patch_size"],
        )


def _merger(name: str, after_block: int) -> MergerNames:
    name = f"model.visual.{name}"
    return MergerNames(after_block, f"{name}.norm", (f"{name}.linear_fc1", f"{name}.linear_fc2"))
