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
    width: int
    mlp_width: int
    output_width: int
    blocks: int
    heads: int
    norm_eps: float
    patch_size: int
    frames_per_patch: int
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
        return 3 * self.frames_per_patch * self.patch_size**2

    @property
    def square_width(self) -> int:
        return self.width * self.merge_size**2

    @property
    def merger_weights(self) -> int:
        square = self.square_width
        return sum(
            square * ((len(merger.layers) - 1) * square + self.output_width)
            for merger in self.mergers
        )

    @property
    def degrees(self) -> list[int]:
        return [n for n in range(1, self.heads + 1) if self.heads % n == 0]
