"""SmolVLM and Idefics3: a SigLIP tower over tiles, on a Llama decoder."""

from vlm_server.encoders.config import BlockNames, MergerNames, VisionConfig
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.smolvlm import Tiles
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.text_decoder.config import DecoderConfig

# Published configs leave out the values that are transformers' defaults.
TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
}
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
    connector = MergerNames(
        after_block=tower["num_hidden_layers"] - 1,
        norm="model.vision_model.post_layernorm",
        layers=("model.connector.modality_projection.proj",),
    )
    return Architecture(
        DecoderConfig.parse(
            config["text_config"],
            prefix="model.text_model",
            tied=config.get("tie_word_embeddings", False),
            normalises_heads=False,
        ),
        VisionConfig(
            width=tower["hidden_size"],
            mlp_width=tower["intermediate_size"],
            output_width=config["text_config"]["hidden_size"],
            blocks=tower["num_hidden_layers"],
            heads=tower["num_attention_heads"],
            norm_eps=tower.get("layer_norm_eps", 1e-6),
            patch_size=tower["patch_size"],
            frames_per_patch=1,
            merge_size=merge_size,
            position_table_side=side,
            rope_theta=None,
            mean=tuple(images["image_mean"]),
            std=tuple(images["image_std"]),
            patch_embedding="model.vision_model.embeddings.patch_embedding",
            position_table="model.vision_model.embeddings.position_embedding",
            block_names=BLOCK,
            mergers=(connector,),
        ),
        Tiles.parse(
            images,
            checkpoint.processor("video", optional=True),
            checkpoint.chat_template() or "",
            Grid(side, side, merge_size),
        ),
    )
