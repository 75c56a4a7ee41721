"""A vision tower's sizes, and where a checkpoint keeps its weights."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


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
