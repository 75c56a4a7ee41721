"""Qwen3-VL: a tower with 2-D rotary positions and deepstack, on a Qwen3 decoder with M-RoPE."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vlm_server.encoders.qwen3_vl_config import Qwen3VLVisionConfig
from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry
from vlm_server.families import qwen3, towers
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.reference import INPUT, Reference, Tap
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.text_decoder.rotary import MRope, rope_parameters

PREFIX = "model.language_model"
MROPE = MRope((24, 20, 20), interleaved=True)
# Saved configs may leave out the values that are transformers' defaults.
TEXT_DEFAULTS = qwen3.DEFAULTS | {"max_position_embeddings": 128_000, "rope_theta": 500_000}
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


class Qwen3VLReference(Reference):
    """Adds deepstack to what `verify` compares."""

    @property
    def _num_deepstack(self) -> int:
        return self.vision.num_feature_maps - 1 if self.vision else 0

    def layer_taps(self, index: int) -> Iterator[Tap]:
        yield from super().layer_taps(index)
        if index < self._num_deepstack:
            following = f"layers.{index + 1}" if index + 1 < self.num_layers else "norm"
            name = f"decoder layer {index} deepstack addition"
            yield Tap(name, following, INPUT, needs_media=True)

    def extra_feature_taps(self) -> Iterator[Tap]:
        for index in range(self._num_deepstack):
            yield Tap(f"deepstack merger {index}", "", "deepstack_visual_embeds", item=index)

    def processor_type(self, for_video: bool) -> str:
        return "qwen3_vl"

    def video_processor_config(self) -> dict[str, Any]:
        config = super().video_processor_config()
        if not self.checkpoint.processor("video", optional=True):
            # Without a video config, transformers would apply one image's pixel limits to the whole
            # video. So the limits for video are set here.
            config["size"] = {"shortest_edge": 4096, "longest_edge": 25_165_824}
        if config.get("num_frames"):  # transformers refuses num_frames and fps together
            config["fps"] = None
        return config

    def shrunk_vision_config(self) -> dict[str, Any]:
        count = self._num_deepstack
        return {"depth": max(2, count + 1), "deepstack_visual_indexes": list(range(count))}


def describe(checkpoint: Checkpoint) -> Architecture:
    decoder = qwen3.decoder_config(checkpoint.json("config.json"), PREFIX, TEXT_DEFAULTS, MROPE)
    model_class = "vlm_server.text_decoder.qwen3_vl:Qwen3VLDecoder"
    return with_vision_tower(replace(decoder, model_class=model_class), checkpoint)


def with_vision_tower(decoder: DecoderConfig, checkpoint: Checkpoint) -> Architecture:
    """Returns the architecture of this decoder under the checkpoint's Qwen3-VL tower."""
    config, images = checkpoint.json("config.json"), checkpoint.processor("image")
    tower = towers.qwen_tower_config(config, TOWER_DEFAULTS)
    videos = checkpoint.processor("video", optional=True)
    towers.require(tower, "vision_config", in_channels=3, temporal_patch_size=2)
    towers.check_qwen_processors(tower, images, videos)
    return Architecture(
        decoder,
        Qwen3VLVisionConfig(
            hidden_size=tower["hidden_size"],
            intermediate_size=tower["intermediate_size"],
            out_hidden_size=tower["out_hidden_size"],
            num_layers=tower["depth"],
            num_heads=tower["num_heads"],
            norm_eps=1e-6,
            patch_size=tower["patch_size"],
            temporal_patch_size=tower["temporal_patch_size"],
            merge_size=tower["spatial_merge_size"],
            image_normalization=towers.normalization(images, towers.OPENAI_CLIP),
            video_normalization=towers.normalization(videos or images, towers.HALVES),
            activation=towers.activation(tower),
            rope_theta=rope_parameters(tower, ("default", "axial"))["rope_theta"],
            position_table_side=math.isqrt(tower["num_position_embeddings"]),
            deepstack_indexes=tuple(tower["deepstack_visual_indexes"]),
        ),
        Qwen3VLGeometry.parse(images, videos, tower["patch_size"], tower["spatial_merge_size"]),
        reference=Qwen3VLReference,
    )
