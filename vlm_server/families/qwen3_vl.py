"""Qwen3-VL: a tower with 2-D rotary positions and deepstack, on a Qwen3 decoder with M-RoPE."""

import math

from vlm_server.encoders.config import BlockNames, MergerNames, VisionConfig
from vlm_server.encoders.qwen3_vl import WholeImage
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.text_decoder.config import DecoderConfig

BLOCK = BlockNames(
    prefix="model.visual.blocks.{}",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="norm2",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)


def describe(checkpoint: Checkpoint) -> Architecture:
    config, images = checkpoint.json("config.json"), checkpoint.processor("image")
    tower = config["vision_config"]
    clips = checkpoint.processor("video", optional=True)
    deepstack = enumerate(tower["deepstack_visual_indexes"])
    return Architecture(
        DecoderConfig.parse(
            config["text_config"],
            prefix="model.language_model",
            tied=config.get("tie_word_embeddings", False),
            normalises_heads=True,
        ),
        VisionConfig(
            width=tower["hidden_size"],
            mlp_width=tower["intermediate_size"],
            output_width=tower["out_hidden_size"],
            blocks=tower["depth"],
            heads=tower["num_heads"],
            norm_eps=1e-6,
            patch_size=tower["patch_size"],
            frames_per_patch=tower["temporal_patch_size"],
            merge_size=tower["spatial_merge_size"],
            position_table_side=math.isqrt(tower["num_position_embeddings"]),
            rope_theta=(tower.get("rope_parameters") or {}).get("rope_theta", 10_000),
            mean=tuple(images["image_mean"]),
            std=tuple(images["image_std"]),
            patch_embedding="model.visual.patch_embed.proj",
            position_table="model.visual.pos_embed",
            block_names=BLOCK,
            mergers=(
                _merger("merger", tower["depth"] - 1),
                *(_merger(f"deepstack_merger_list.{index}", block) for index, block in deepstack),
            ),
        ),
        WholeImage.parse(images, clips, tower["patch_size"], tower["spatial_merge_size"]),
    )


def _merger(name: str, after_block: int) -> MergerNames:
    name = f"model.visual.{name}"
    return MergerNames(after_block, f"{name}.norm", (f"{name}.linear_fc1", f"{name}.linear_fc2"))
