"""Gemma 4's vision side: the tower's config, the geometry, and what `verify` must know of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from vlm_server.encoders.config import Normalization
from vlm_server.encoders.gemma4_config import Gemma4VisionConfig
from vlm_server.encoders.gemma4_geometry import Gemma4Geometry
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.patches import coordinates
from vlm_server.families import towers
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.reference import Reference
from vlm_server.text_decoder.rotary import rope_parameters

# Saved configs may leave out the values that are transformers' defaults.
TOWER_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_theta": 100,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10_240,
    "use_clipped_linears": False,
    "standardize": False,
}
PROCESSOR_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3}
IDENTITY = Normalization((0,) * 3, (1,) * 3)


class Gemma4VisionReference(Reference):
    """Describes transformers' tower for `verify`, and reorders its patches to match ours.

    transformers keeps a view's patches in row-major order, and pads each view to its budget.
    """

    vision_blocks = "encoder.layers"
    vision_mlp_norm = "pre_feedforward_layernorm"
    # transformers' table is in another channel order. A fault shows in the first block's attention.
    has_vision_rotary = False

    def tower_rows(self, x: NDArray[Any], grids: Sequence[Grid]) -> NDArray[Any]:
        views = zip(x, grids, strict=True)
        return np.concatenate([view[coordinates(grid) @ [grid.columns, 1]] for view, grid in views])

    def pixel_rows(self, pixel_values: NDArray[Any], grids: Sequence[Grid]) -> NDArray[Any]:
        """Also scales the pixels to [-1, 1], which transformers does inside its tower."""
        rows = self.tower_rows(pixel_values, grids)
        return np.asarray(2 * rows - 1).reshape(len(rows), -1, 3).swapaxes(1, 2).reshape(rows.shape)

    def video_processor_config(self) -> dict[str, Any]:
        return self.checkpoint.processor("video", optional=True)


def describe_tower(
    checkpoint: Checkpoint, out_hidden_size: int
) -> tuple[Gemma4VisionConfig, Gemma4Geometry]:
    """Reads the tower's and the processors' configs. `out_hidden_size` is the decoder's width."""
    tower = TOWER_DEFAULTS | checkpoint.json("config.json")["vision_config"]
    images = PROCESSOR_DEFAULTS | {"do_normalize": False} | checkpoint.processor("image")
    videos = PROCESSOR_DEFAULTS | checkpoint.processor("video", optional=True)
    _check_tower(tower)
    _check_processors(tower, images, videos)
    normalization = _normalization(images)
    config = Gemma4VisionConfig(
        hidden_size=tower["hidden_size"],
        intermediate_size=tower["intermediate_size"],
        out_hidden_size=out_hidden_size,
        num_layers=tower["num_hidden_layers"],
        num_heads=tower["num_attention_heads"],
        norm_eps=tower["rms_norm_eps"],
        patch_size=tower["patch_size"],
        temporal_patch_size=1,
        merge_size=tower["pooling_kernel_size"],
        image_normalization=normalization,
        video_normalization=normalization,
        rope_theta=rope_parameters(tower, ("default", "axial"))["rope_theta"],
        position_table_rows=tower["position_embedding_size"],
        has_clamps=bool(tower["use_clipped_linears"]),
        standardizes=bool(tower["standardize"]),
    )
    sizes = config.patch_size, config.merge_size, config.position_table_rows
    return config, Gemma4Geometry.parse(images, videos, *sizes)


def _normalization(processor: dict[str, Any]) -> Normalization:
    """Combines the processor's normalization with the tower's own, which is 2 * (x - 0.5)."""
    mean, std = np.array(towers.normalization(processor, IDENTITY))
    return Normalization(tuple((mean + std / 2).tolist()), tuple((std / 2).tolist()))


def _check_tower(tower: dict[str, Any]) -> None:
    num_heads, head_dim = tower["num_attention_heads"], tower["head_dim"]
    towers.require(tower, "vision_config", num_key_value_heads=num_heads)
    if head_dim % 4 or num_heads * head_dim != tower["hidden_size"]:
        raise ValueError(
            f"head_dim is {head_dim} in vision_config; it must be a multiple of 4, and hidden_size "
            "divided by num_attention_heads"
        )
    if towers.ACTIVATIONS.get(name := tower["hidden_activation"]) != "gelu_tanh":
        raise ValueError(f"hidden_activation {name!r} in vision_config is not supported")


def _check_processors(
    tower: dict[str, Any], images: dict[str, Any], videos: dict[str, Any]
) -> None:
    for kind, processor in ("image", images), ("video", videos):
        towers.require(
            processor,
            f"the {kind} processor's config",
            do_resize=True,
            resample=Resampling.BICUBIC.value,
            patch_size=tower["patch_size"],
            pooling_kernel_size=tower["pooling_kernel_size"],
        )
    if _normalization(images) != _normalization(videos):
        raise ValueError(
            "the image and video processors must agree in do_rescale, rescale_factor, "
            "do_normalize, image_mean and image_std"
        )
