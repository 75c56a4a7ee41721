"""SmolVLM and Idefics3: a SigLIP tower over tiles, on a Llama decoder."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.smolvlm_config import SmolVLMVisionConfig
from vlm_server.encoders.smolvlm_geometry import SmolVLMGeometry
from vlm_server.encoders.smolvlm_video import number_to_words
from vlm_server.families import llama, qwen2, qwen3, towers
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.reference import Reference

# Published configs leave out the values that are transformers' defaults.
TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
DECODERS = {
    "llama": llama.decoder_config,
    "qwen2": qwen2.decoder_config,
    "qwen3": qwen3.decoder_config,
}


class SmolVLMReference(Reference):
    """Describes transformers' SmolVLM for `verify`, and reorders its patches to match ours.

    transformers keeps a tile's patches in row-major order. We keep the patches that merge into one
    token next to each other.
    """

    vision: VisionConfig
    vision_blocks = "encoder.layers"
    vision_mlp_norm = "layer_norm2"
    has_vision_rotary = False
    processor_imports: ClassVar[Mapping[str, object]] = {"num2words": number_to_words}

    def tower_rows(self, x: NDArray[Any], grids: Sequence[Grid]) -> NDArray[Any]:
        merge, width = self.vision.merge_size, x.shape[-1]
        side = math.isqrt(x.shape[1]) // merge
        return x.reshape(-1, side, merge, side, merge, width).swapaxes(2, 3).reshape(-1, width)

    def pixel_rows(self, pixel_values: NDArray[Any], grids: Sequence[Grid]) -> NDArray[Any]:
        patch = self.vision.patch_size
        side = pixel_values.shape[-1] // patch
        tiles = pixel_values[..., : side * patch, : side * patch]
        patches = tiles.reshape(-1, 3, side, patch, side, patch).transpose(0, 2, 4, 1, 3, 5)
        return self.tower_rows(patches.reshape(len(patches), side**2, -1), grids)

    def processor_type(self, for_video: bool) -> str:
        return "smolvlm" if for_video else "idefics3"


def describe(checkpoint: Checkpoint) -> Architecture:
    config, images = checkpoint.json("config.json"), checkpoint.processor("image")
    tower = TOWER_DEFAULTS | config["vision_config"]
    side, merge_size = tower["image_size"] // tower["patch_size"], config.get("scale_factor", 2)
    if (decoder_type := config["text_config"].get("model_type", "llama")) not in DECODERS:
        raise ValueError(f"model_type {decoder_type!r} in text_config is not supported")
    decoder = DECODERS[decoder_type](config, prefix="model.text_model")
    videos = checkpoint.processor("video", optional=True)
    _check(tower, images, videos)
    normalization = towers.normalization(images, towers.HALVES)
    return Architecture(
        decoder,
        SmolVLMVisionConfig(
            hidden_size=tower["hidden_size"],
            intermediate_size=tower["intermediate_size"],
            out_hidden_size=decoder.hidden_size,
            num_layers=tower["num_hidden_layers"],
            num_heads=tower["num_attention_heads"],
            norm_eps=tower.get("layer_norm_eps", 1e-6),
            patch_size=tower["patch_size"],
            temporal_patch_size=1,
            merge_size=merge_size,
            image_normalization=normalization,
            video_normalization=normalization,
            activation=towers.activation(tower),
            patches_per_tile=side**2,
        ),
        SmolVLMGeometry.parse(
            images, videos, checkpoint.chat_template() or "", Grid(side, side, merge_size)
        ),
        reference=SmolVLMReference,
    )


def _check(tower: dict[str, Any], images: dict[str, Any], videos: dict[str, Any]) -> None:
    towers.require(tower, "vision_config", num_channels=3)
    for kind, processor in ("image", images), ("video", videos):
        towers.require(processor, f"the {kind} processor's config", do_resize=True)
    tile, patch = images["max_image_size"]["longest_edge"], tower["patch_size"]
    if tile // patch != tower["image_size"] // patch:
        raise ValueError(
            f"the image processor's max_image_size is {tile}; "
            f"only the tower's image_size, {tower['image_size']}, is supported"
        )
    if len({towers.normalization(each, towers.HALVES) for each in (images, videos or images)}) > 1:
        raise ValueError(
            "the image and video processors must agree in do_rescale, rescale_factor, "
            "do_normalize, image_mean and image_std"
        )
