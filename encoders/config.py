"""A vision tower's sizes, and where a checkpoint keeps its weights."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vlm_server.kernels.specs import AttentionSpec, LayerSpec, MatrixSpec, ModelSpec, WeightFormat


class Normalization(NamedTuple):
    """Each channel's mean and standard deviation, for pixels from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class BlockNames:
    """Relative to `prefix`, which takes the block's index."""

    prefix: str
    attention_norm: str
    qkv: tuple[str, ...]
    output: str
    mlp_norm: str
    up: str
    down: str


@dataclass(frozen=True)
class MergerNames:
    """A merger turns each square of patches into a token: a norm, then one layer or two."""

    after_block: int
    norm: str
    layers: tuple[str, ...]


@dataclass(frozen=True)
class VisionConfig:
    hidden_size: int
    intermediate_size: int
    out_hidden_size: int
    num_layers: int
    num_heads: int
    norm_eps: float
    patch_size: int
    temporal_patch_size: int
    merge_size: int
    position_table_side: int
    rope_theta: float | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_embedding: str
    position_table: str
    block_names: BlockNames
    mergers: tuple[MergerNames, ...]  # the embeddings' first, then one for each deepstack layer
    activation: Literal["gelu", "gelu_tanh"] = "gelu_tanh"  # of the blocks' MLPs
    layer_norms: bool = False  # every norm must have a bias; otherwise one without is an RMSNorm
    clip_normalization: Normalization | None = None  # for patches that hold several frames
    model_class: str = "vlm_server.encoders.tower:Tower"

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        """Describes one rank's layers."""
        hidden, inner = self.hidden_size, math.ceil(self.intermediate_size / tp_size)
        heads, head_dim = self.num_heads // tp_size, hidden // self.num_heads
        matrices = (
            MatrixSpec("qkv", 3 * heads * head_dim, hidden, weight_format),
            MatrixSpec("attention_output", hidden, heads * head_dim, weight_format),
            MatrixSpec("mlp_up", inner, hidden, weight_format),
            MatrixSpec("mlp_down", hidden, inner, weight_format),
        )
        others = [
            MatrixSpec("patch_embedding", hidden, self.values_per_patch),
            MatrixSpec("embedding", self.position_table_side**2, hidden, uses_per_row=0),
        ]
        merged, out, uses = self.merged_size, self.out_hidden_size, self.merge_size**-2
        for merger in self.mergers:
            part = math.ceil((merged if len(merger.layers) > 1 else out) / tp_size)
            shapes = [(part, merged), (out, part)][: len(merger.layers)]
            others += [MatrixSpec("merger", *shape, uses_per_row=uses) for shape in shapes]
        block = LayerSpec(matrices, AttentionSpec(heads, heads, head_dim))
        return ModelSpec((block,) * self.num_layers, tuple(others))

    @property
    def num_feature_maps(self) -> int:
        """The number of [tokens, hidden size] tensors that the decoder gets for each view."""
        return len(self.mergers)

    @property
    def num_stages(self) -> int:
        """The number of graphs that are compiled for each vision bucket."""
        return 2 + len(self.mergers[:2])

    @property
    def values_per_patch(self) -> int:
        return 3 * self.temporal_patch_size * self.patch_size**2

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.merge_size**2

    @property
    def merger_weights(self) -> int:
        square = self.merged_size
        return sum(
            square * ((len(merger.layers) - 1) * square + self.out_hidden_size)
            for merger in self.mergers
        )

    @property
    def tp_sizes(self) -> list[int]:
        return [n for n in range(1, self.num_heads + 1) if self.num_heads % n == 0]
