"""The sizes that every vision tower has. A family's subclass adds its own, and lists its layers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from vlm_server.kernels.specs import AttentionSpec, LayerSpec, MatrixSpec, ModelSpec, WeightFormat

MlpActivation = Literal["gelu", "gelu_tanh", "quick_gelu"]  # activations for an ungated MLP


class Normalization(NamedTuple):
    """Each channel's mean and standard deviation, for pixels from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class VisionConfig(ABC):
    model_class: ClassVar[str]  # the `Encoder` as "module:Class", so that this imports no torch

    hidden_size: int
    intermediate_size: int
    out_hidden_size: int
    num_layers: int
    num_heads: int
    norm_eps: float
    patch_size: int
    temporal_patch_size: int
    merge_size: int  # a token is a square of this many patches on each side
    image_normalization: Normalization
    video_normalization: Normalization  # for patches that hold several frames

    @abstractmethod
    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        """Lists one rank's layers and matrices. `weight_format` applies to the blocks only."""

    @property
    def num_feature_maps(self) -> int:
        """The number of tensors that the encoder gives the decoder for each view."""
        return 1

    @property
    def num_stages(self) -> int:
        """The number of graphs that the encoder compiles for each bucket."""
        return 3

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def values_per_patch(self) -> int:
        return 3 * self.temporal_patch_size * self.patch_size**2

    @property
    def merged_size(self) -> int:
        """The width of a token's patches when they are joined into one row."""
        return self.hidden_size * self.merge_size**2

    @property
    def tp_sizes(self) -> list[int]:
        """The tensor-parallel sizes that give each rank whole heads."""
        return [n for n in range(1, self.num_heads + 1) if self.num_heads % n == 0]


def patch_embedding_spec(config: VisionConfig) -> MatrixSpec:
    return MatrixSpec("patch_embedding", config.hidden_size, config.values_per_patch)


def block_spec(
    config: VisionConfig,
    tp_size: int,
    weight_format: WeightFormat,
    gated: bool = False,
    window: int | None = None,
) -> LayerSpec:
    """Describes one rank's part of a `blocks.Block`."""
    hidden, num_heads = config.hidden_size, config.num_heads // tp_size
    attended, inner = num_heads * config.head_dim, math.ceil(config.intermediate_size / tp_size)
    matrices = (
        MatrixSpec("qkv", 3 * attended, hidden, weight_format),
        MatrixSpec("attention_output", hidden, attended, weight_format),
        MatrixSpec("mlp_up", 2 * inner if gated else inner, hidden, weight_format),
        MatrixSpec("mlp_down", hidden, inner, weight_format),
    )
    return LayerSpec(matrices, AttentionSpec(num_heads, num_heads, config.head_dim, window))


def mlp_merger_spec(config: VisionConfig, tp_size: int) -> tuple[MatrixSpec, ...]:
    """Describes one rank's part of a merger with two layers."""
    inner, uses = math.ceil(config.merged_size / tp_size), config.merge_size**-2
    return (
        MatrixSpec("merger", inner, config.merged_size, "w16a16", uses_per_row=uses),
        MatrixSpec("merger", config.out_hidden_size, inner, "w16a16", uses_per_row=uses),
    )
