"""Gemma 4's vision encoder: blocks with a norm before and after each sublayer, and 3x3 pooling."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_server.encoders.encoder import Encoder, Pack
from vlm_server.encoders.gemma4_config import Gemma4VisionConfig
from vlm_server.encoders.gemma4_weights import (
    Block,
    Embedding,
    Pooler,
    SublayerEnd,
    TowerReader,
)
from vlm_server.encoders.patches import coordinates
from vlm_server.kernels.graph import Graph, Resumable
from vlm_server.kernels.weights import WeightReader


class Positions(NamedTuple):
    """The position of each patch, in the forms that the embedding stage takes."""

    coordinates: Tensor  # [rows, 2]: the patch's x and y
    table_ids: Tensor  # [rows, 2]: the position table's rows for them
    coefficients: Tensor  # [rows, 2]: ones, and zeros in the padding


class Graphs(NamedTuple):
    embed: Graph
    block: Graph
    pool: Graph


class Gemma4Encoder(Encoder[Gemma4VisionConfig, Graphs]):
    def __init__(self, config: Gemma4VisionConfig, weights: WeightReader) -> None:
        super().__init__(config, weights)
        self._weight_format = weights.weight_format
        reader = TowerReader(config, weights)
        self.embedding = reader.embedding()
        self.blocks = [reader.block(index) for index in range(config.num_layers)]
        self.pooler = reader.pooler()

    def forward(self, graphs: Graphs, pack: Pack) -> Resumable[list[Tensor]]:
        filled, positions = pack.filled, self._positions(pack)
        bounds = self.attention_bounds((grid.patches for grid in pack.grids), pack)
        x, rotations = graphs.embed(self.embedding, pack.pixels, positions, filled=filled)
        for n, block in enumerate(self.blocks):
            x = yield from self.run_layer(n, graphs.block, block, x, rotations, bounds, pack=pack)
        return [graphs.pool(self.pooler, x, filled=filled)]

    def embed(
        self, embedding: Embedding, pixels: Tensor, positions: Positions
    ) -> tuple[Tensor, Tensor]:
        ops = self.ops
        x = ops.linear(pixels, embedding.patch_embedding)
        x = ops.embed(embedding.position_table, positions.table_ids, positions.coefficients, x)
        return ops.tap("patch embedding", x), ops.rotations(positions.coordinates, embedding.rotary)

    def block(self, block: Block, x: Tensor, rotations: Tensor, bounds: Tensor) -> Tensor:
        ops, num_heads = self.ops, self.config.num_heads // self.shard.tp_size
        if self.config.has_clamps:
            qkv = ops.concat(*(ops.linear(x, layer, block.attention_norm) for layer in block.qkv))
        else:
            qkv = ops.qkv(x, block.qkv[0], block.attention_norm)
        attended = ops.packed_attention(
            qkv, num_heads, rotations, bounds, self._weight_format, block.head_norms
        )
        x = self._add_sublayer(x, partial(ops.linear, attended, block.output), block.attention_end)
        x = ops.tap("vision block {} attention", x)
        x = self._add_sublayer(x, partial(ops.mlp, x, block.mlp), block.mlp_end)
        return ops.tap("vision block {} MLP", x)

    def pool(self, pooler: Pooler, x: Tensor) -> Tensor:
        """Averages each token's patches, which are consecutive rows, and projects the result."""
        pooled = self.ops.average_pool(x, self.config.merge_size**2, pooler.scale, pooler.shift)
        return self.ops.linear(pooled, pooler.projection, pooler.norm)

    def compile(self, size: int) -> Graphs:
        pixels = self.example(size, self.config.values_per_patch)
        x = self.example(size, self.config.hidden_size)
        rotations = self.example(size, self.config.head_dim, dtype=torch.float32)
        bounds = self.example(size, 2, dtype=torch.int32)
        return Graphs(
            self.compile_stage(self.embed, [self.embedding], pixels, self._position_shapes(size)),
            self.compile_stage(self.block, self.blocks, x, rotations, bounds),
            self.compile_stage(self.pool, [self.pooler], x),
        )

    def _add_sublayer(self, x: Tensor, last_op: Callable[..., Tensor], end: SublayerEnd) -> Tensor:
        """Sums a sublayer's result over the ranks, normalises it and adds it to `x`."""
        result = self.ops.row_parallel(last_op, self.shard, residual=None)
        if end.bounds is not None:
            result = self.ops.clamp(result, end.bounds)
        return self.ops.normalize(result, end.norm, residual=x)

    def _position_shapes(self, size: int) -> Positions:
        pairs = self.example(size, 2, dtype=torch.int32)
        return Positions(pairs, pairs, self.example(size, 2, dtype=torch.float32))

    def _positions(self, pack: Pack) -> Positions:
        shapes = self._position_shapes(len(pack.pixels))
        views = [coordinates(grid)[:, ::-1] for grid in pack.grids]
        table_starts = np.array([0, self.config.position_table_rows])
        return Positions(
            self.padded(views, shapes.coordinates),
            self.padded((xy + table_starts for xy in views), shapes.table_ids),
            self.padded(map(np.ones_like, views), shapes.coefficients),
        )
