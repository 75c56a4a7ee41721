"""SmolVLM and Idefics3: a SigLIP tower over tiles, on a Llama decoder."""

from typing import Any

from vlm_server.encoders.config import BlockNames, MergerNames, VisionConfig
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.smolvlm_geometry import SmolVLMGeometry
from vlm_server.families import towers
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.decoders import parse_decoder

# Published configs leave out the values that are transformers' defaults.
TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
DECODER_TYPES = ("llama", "qwen2", "qwen3")
BLOCK = BlockNames(
    prefix="model.vision_model.encoder.layers.{}",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)


def describe(checkpoint: Checkpoint) -> Architecture:
    config, images = checkpoint.json("config.json"), checkpoint.processor("image")
    tower = TOWER_DEFAULTS | config["vision_config"]
    side, merge_size = tower["image_size"] // tower["patch_size"], config.get("scale_factor", 2)
    if (decoder_type := config["text_config"].get("model_type", "llama")) not in DECODER_TYPES:
        raise ValueError(f"model_type {decoder_type!r} in text_config is not supported")
    decoder = parse_decoder(config, decoder_type, prefix="model.text_model")
    clips = checkpoint.processor("video", optional=True)
    _check(tower, images, clips)
    mean, std = towers.normalization(images, towers.HALVES)
    connector = MergerNames(
        after_block=tower["num_hidden_layers"] - 1,
        norm="model.vision_model.post_layernorm",
        layers=("model.connector.modality_projection.proj",),
    )
    return Architecture(
        decoder,
        VisionConfig(
            hidden_size=tower["hidden_size"],
            intermediate_size=tower["intermediate_size"],
            out_hidden_size=decoder.hidden_size,
            num_layers=tower["num_hidden_layers"],
            num_heads=tower["num_attention_heads"],
            norm_eps=tower.get("layer_norm_eps", 1e-6),
            patch_size=tower["patch_size"],
            temporal_patch_size=1,
            merge_size=merge_size,
            position_table_side=side,
            rope_theta=None,
            mean=mean,
            std=std,
            patch_embedding="model.vision_model.embeddings.patch_embedding",
            position_table="model.vision_model.embeddings.position_embedding",
            block_names=BLOCK,
            mergers=(connector,),
            activation=towers.activation(tower),
            layer_norms=True,
        ),
        SmolVLMGeometry.parse(
            images,
            clips,
            checkpoint.chat_template() or "",
            Grid(side, side, merge_size),
        ),
    )


def _check(tower: dict[str, Any], images: dict[str, Any], clips: dict[str, Any]) -> None:
    towers.require(tower, "vision_config", num_channels=3)
    for kind, processor in ("image", images), ("video", clips):
        towers.require(processor, f"the {kind} processor's config", do_resize=True)
    tile, patch = images["max_image_size"]["longest_edge"], tower["patch_size"]
    if tile // patch != tower["image_size"] // patch:
        raise ValueError(
            f"the image processor's max_image_size is {tile}; "
            f"only the tower's image_size, {tower['image_size']}, is supported"
        )
    if len({towers.normalization(each, towers.HALVES) for each in (images, clips or images)}) > 1:
        raise ValueError(
            "the image and video processors must agree in do_rescale, rescale_factor, "
            "do_normalize, image_mean and image_std"
        )
