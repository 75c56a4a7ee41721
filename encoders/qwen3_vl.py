"""Qwen3-VL's vision encoder: interpolated position embeddings, 2-D RoPE and deepstack."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_server.encoders.blocks import (
    VisionLayers,
    axial_rotary,
    read_layer_norm,
    read_qwen_block,
)
from vlm_server.encoders.encoder import Encoder, Pack
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.patches import coordinates
from vlm_server.encoders.qwen3_vl_config import Qwen3VLVisionConfig
from vlm_server.kernels.graph import Graph, Resumable
from vlm_server.kernels.layers import Linear, Mlp, Rotary
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.weights import WeightReader

PREFIX = "model.visual"
MLP_NAMES = "linear_fc1", "linear_fc2"


class Embedding(NamedTuple):
    patch_embedding: Linear
    position_table: Linear
    rotary: Rotary


class Positions(NamedTuple):
    """The position of each patch, in the forms that the embedding stage takes."""

    table_ids: Tensor  # [rows, 4]: the position table's rows around the patch
    coefficients: Tensor  # [rows, 4]: their bilinear weights
    coordinates: Tensor  # [rows, 2]: the patch's row and column


class Graphs(NamedTuple):
    embed: Graph
    block: Graph
    merger: Graph
    deepstack_merger: Graph | None


class Qwen3VLEncoder(Encoder[Qwen3VLVisionConfig, Graphs]):
    def __init__(self, config: Qwen3VLVisionConfig, weights: WeightReader) -> None:
        super().__init__(config, weights)
        self.layers = VisionLayers(config, weights)
        exact, table_rows = weights.unquantized(), config.position_table_side**2
        self.embedding = Embedding(
            exact.replicated(f"{PREFIX}.patch_embed.proj", config.hidden_size),
            exact.table(f"{PREFIX}.pos_embed", TensorSlice(0, table_rows, table_rows)),
            axial_rotary(self.ops, config.head_dim, config.rope_theta),
        )
        self.blocks = [
            read_qwen_block(weights, f"{PREFIX}.blocks.{n}", config, MLP_NAMES, config.activation)
            for n in range(config.num_layers)
        ]
        mergers = weights.unquantized("w16a16")
        self.merger = self._read_merger(mergers, "merger")
        self.deepstack_mergers = {
            block: self._read_merger(
                mergers, f"deepstack_merger_list.{config.deepstack_indexes.index(block)}"
            )
            for block in config.deepstack_blocks
        }
        # The last result is cached, because all of a video's views have the same grid.
        self._interpolation = lru_cache(1)(partial(interpolation, side=config.position_table_side))

    def forward(self, graphs: Graphs, pack: Pack) -> Resumable[list[Tensor]]:
        filled, positions = pack.filled, self._positions(pack)
        bounds = self.attention_bounds((grid.patches for grid in pack.grids), pack)
        x, rotations = graphs.embed(self.embedding, pack.pixels, positions, filled=filled)
        deepstack = []
        for n, block in enumerate(self.blocks):
            x = yield from self.run_layer(n, graphs.block, block, x, rotations, bounds, pack=pack)
            if graphs.deepstack_merger and (merger := self.deepstack_mergers.get(n)):
                deepstack.append(graphs.deepstack_merger(merger, x, filled=filled))
        return [graphs.merger(self.merger, x, filled=filled), *deepstack]

    def embed(
        self, embedding: Embedding, pixels: Tensor, positions: Positions
    ) -> tuple[Tensor, Tensor]:
        ops = self.ops
        x = ops.linear(pixels, embedding.patch_embedding)
        x = ops.embed(embedding.position_table, positions.table_ids, positions.coefficients, x)
        rotations = ops.rotations(positions.coordinates, embedding.rotary)
        return ops.tap("patch embedding", x), ops.tap("vision rotary angles", rotations)

    def compile(self, size: int) -> Graphs:
        config, merge = self.config, self.layers.mlp_merger
        pixels = self.example(size, config.values_per_patch)
        x = self.example(size, config.hidden_size)
        rotations = self.example(size, config.head_dim, dtype=torch.float32)
        bounds = self.example(size, 2, dtype=torch.int32)
        deepstack = list(self.deepstack_mergers.values())
        return Graphs(
            self.compile_stage(self.embed, [self.embedding], pixels, self._position_shapes(size)),
            self.compile_stage(self.layers.block, self.blocks, x, rotations, bounds),
            self.compile_stage(merge, [self.merger], x),
            # Deepstack mergers need their own graph. They normalize after merging patches, so their
            # norms are wider than the final merger's.
            self.compile_stage(merge, deepstack, x) if deepstack else None,
        )

    def _position_shapes(self, size: int) -> Positions:
        return Positions(
            self.example(size, 4, dtype=torch.int32),
            self.example(size, 4, dtype=torch.float32),
            self.example(size, 2, dtype=torch.int32),
        )

    def _positions(self, pack: Pack) -> Positions:
        shapes = self._position_shapes(len(pack.pixels))
        mixes = [self._interpolation(grid) for grid in pack.grids]
        return Positions(
            self.padded((ids for ids, _ in mixes), shapes.table_ids),
            self.padded((coefficients for _, coefficients in mixes), shapes.coefficients),
            self.padded(map(coordinates, pack.grids), shapes.coordinates),
        )

    def _read_merger(self, weights: WeightReader, name: str) -> Mlp:
        config, name = self.config, f"{PREFIX}.{name}"
        norm = read_layer_norm(weights, f"{name}.norm", config.norm_eps)
        return weights.mlp(
            norm, [f"{name}.linear_fc1"], f"{name}.linear_fc2", config.merged_size, "gelu"
        )


def interpolation(grid: Grid, side: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Stretches the square position table over a grid, bilinearly and with aligned corners.

    Returns four table rows and their weights for each patch.
    """
    points = coordinates(grid) * (side - 1) / np.maximum([grid.rows - 1, grid.columns - 1], 1)
    corners = np.floor(points)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]
    coefficients = (1 - np.abs(corners - points[:, None])).prod(-1)
    ids = np.minimum(corners, side - 1) @ [side, 1]
    return ids.astype(np.int32), coefficients.astype(np.float32)
