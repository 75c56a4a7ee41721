"""A vision transformer in three stages: embed, block and merge.

Stages take their weights as inputs, so one compiled block serves every layer.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.encoders.config import MergerNames, VisionConfig
from vlm_server.kernels.backend import Backend, Linear, Mlp, Norm, Rotary
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.weights import WeightReader


class Patches(NamedTuple):
    """Views packed one after another: one row a patch."""

    values: Tensor  # [rows, values_per_patch]
    table_ids: Tensor  # [rows, 4]
    table_shares: Tensor  # [rows, 4]
    coordinates: Tensor  # [rows, 2]
    bounds: Tensor  # [rows, 2]: the rows of the same view


class Stem(NamedTuple):
    patch_embedding: Linear
    position_table: Linear
    rotary: Rotary | None


class Block(NamedTuple):
    norm: Norm
    qkv: Linear
    output: Linear
    mlp: Mlp


class Projection(NamedTuple):
    norm: Norm
    layer: Linear


class Tower:
    def __init__(self, config: VisionConfig, weights: WeightReader) -> None:
        self.config, self.ops, self.shard = config, weights.backend, weights.shard
        self.weight_format = weights.weight_format
        exact, places = weights.unquantized(), config.position_table_side**2
        self.stem = Stem(
            exact.replicated(config.patch_embedding, config.hidden_size),
            exact.table(config.position_table, TensorSlice(0, places, places)),
            _rotary(config, self.ops),
        )
        self.blocks = [_read_block(config, weights, index) for index in range(config.num_layers)]
        self.mergers = [_read_merger(config, exact, names) for names in config.mergers]

    def embed(self, stem: Stem, patches: Patches) -> tuple[Tensor, Tensor | None]:
        x = self.ops.linear(patches.values, stem.patch_embedding)
        x = self.ops.embed(stem.position_table, patches.table_ids, patches.table_shares, x)
        if stem.rotary is None:
            return x, None
        return x, self.ops.rotations(patches.coordinates, stem.rotary)

    def block(self, block: Block, x: Tensor, rotations: Tensor | None, bounds: Tensor) -> Tensor:
        ops, shard = self.ops, self.shard
        qkv = ops.qkv(x, block.qkv, block.norm)
        heads = self.config.num_heads // shard.tp_size
        attended = ops.packed_attention(qkv, heads, rotations, bounds, self.weight_format)
        x = ops.row_parallel(partial(ops.linear, attended, block.output), shard, residual=x)
        return ops.row_parallel(partial(ops.mlp, x, block.mlp), shard, residual=x)

    def merge(self, merger: Mlp | Projection, x: Tensor) -> Tensor:
        """One row a token. The norm's width says whether it sees a patch or a whole square."""
        ops, config = self.ops, self.config
        x = x.view(x.shape[0] // config.merge_size**2, config.merged_size)
        if isinstance(merger, Mlp):
            return ops.row_parallel(partial(ops.mlp, x, merger), self.shard, residual=None)
        return ops.gather_columns(
            ops.linear(x, merger.layer, merger.norm), self.shard, config.out_hidden_size
        )


def _rotary(config: VisionConfig, ops: Backend) -> Rotary | None:
    """The first half of the frequencies turn with the row, the second with the column."""
    if not config.rope_theta:
        return None
    half = config.hidden_size // config.num_heads // 2
    frequencies = 1 / config.rope_theta ** (torch.arange(0, half, 2) / half)
    axes = torch.arange(2, dtype=torch.int32).repeat_interleave(len(frequencies))
    return Rotary(ops.place(frequencies.repeat(2)), ops.place(axes))


def _read_block(config: VisionConfig, weights: WeightReader, index: int) -> Block:
    names = config.block_names
    prefix = names.prefix.format(index) + "."
    own = weights.shard.split(config.hidden_size)
    fused = 3 // len(names.qkv)
    thirds = [
        TensorSlice(own.start + n * own.full_size, own.length, fused * own.full_size)
        for n in range(fused)
    ]
    return Block(
        weights.norm(prefix + names.attention_norm, config.norm_eps),
        weights.column_parallel(*((prefix + name, cut) for name in names.qkv for cut in thirds)),
        weights.row_parallel(prefix + names.output, own),
        weights.mlp(
            weights.norm(prefix + names.mlp_norm, config.norm_eps),
            [prefix + names.up],
            prefix + names.down,
            config.intermediate_size,
            config.activation,
        ),
    )


def _read_merger(
    config: VisionConfig, weights: WeightReader, names: MergerNames
) -> Mlp | Projection:
    norm = weights.norm(names.norm, config.norm_eps)
    *hidden, last = names.layers
    if hidden:
        return weights.mlp(norm, hidden, last, config.merged_size, "gelu")
    return Projection(
        norm, weights.column_parallel((last, weights.shard.split(config.out_hidden_size)))
    )
