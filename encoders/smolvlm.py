"""SmolVLM's vision encoder: SigLIP over square tiles, then a pixel shuffle and a projection."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_server.encoders.blocks import Block, VisionLayers, read_layer_norm
from vlm_server.encoders.encoder import Encoder, Pack
from vlm_server.encoders.patches import coordinates
from vlm_server.encoders.smolvlm_config import SmolVLMVisionConfig
from vlm_server.kernels.graph import Graph, Resumable
from vlm_server.kernels.layers import Linear, Norm
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.weights import WeightReader

PREFIX = "model.vision_model"
PROJECTION = "model.connector.modality_projection.proj"


class Embedding(NamedTuple):
    patch_embedding: Linear
    position_table: Linear


class Positions(NamedTuple):
    table_ids: Tensor  # [rows, 1]: the patch's row of the position table
    coefficients: Tensor  # [rows, 1]: ones


class Connector(NamedTuple):
    norm: Norm  # SigLIP's final LayerNorm, which is applied to each patch
    projection: Linear


class Graphs(NamedTuple):
    embed: Graph
    block: Graph
    connect: Graph


class SmolVLMEncoder(Encoder[SmolVLMVisionConfig, Graphs]):
    def __init__(self, config: SmolVLMVisionConfig, weights: WeightReader) -> None:
        super().__init__(config, weights)
        self.layers = VisionLayers(config, weights)
        exact, name, rows = weights.unquantized(), f"{PREFIX}.embeddings", config.patches_per_tile
        self.embedding = Embedding(
            exact.replicated(f"{name}.patch_embedding", config.hidden_size),
            exact.table(f"{name}.position_embedding", TensorSlice(0, rows, rows)),
        )
        self.blocks = [self._read_block(weights, index) for index in range(config.num_layers)]
        self.connector = Connector(
            read_layer_norm(exact, f"{PREFIX}.post_layernorm", config.norm_eps),
            exact.column_parallel((PROJECTION, self.shard.split(config.out_hidden_size))),
        )

    def forward(self, graphs: Graphs, pack: Pack) -> Resumable[list[Tensor]]:
        bounds = self.attention_bounds((grid.patches for grid in pack.grids), pack)
        x = graphs.embed(self.embedding, pack.pixels, self._positions(pack), filled=pack.filled)
        for n, block in enumerate(self.blocks):
            x = yield from self.run_layer(n, graphs.block, block, x, None, bounds, pack=pack)
        return [graphs.connect(self.connector, x, filled=pack.filled)]

    def embed(self, embedding: Embedding, pixels: Tensor, positions: Positions) -> Tensor:
        x = self.ops.linear(pixels, embedding.patch_embedding)
        x = self.ops.embed(embedding.position_table, *positions, x)
        return self.ops.tap("patch embedding", x)

    def connect(self, connector: Connector, x: Tensor) -> Tensor:
        """Turns patches into tokens with a pixel shuffle and a projection.

        The patches of a token are consecutive rows, so the pixel shuffle is a reshape.
        """
        x = self.ops.linear(self.layers.merge_patches(x), connector.projection, connector.norm)
        return self.ops.gather_columns(x, self.shard, self.config.out_hidden_size)

    def compile(self, size: int) -> Graphs:
        pixels = self.example(size, self.config.values_per_patch)
        x = self.example(size, self.config.hidden_size)
        bounds = self.example(size, 2, dtype=torch.int32)
        return Graphs(
            self.compile_stage(self.embed, [self.embedding], pixels, self._position_shapes(size)),
            self.compile_stage(self.layers.block, self.blocks, x, None, bounds),
            self.compile_stage(self.connect, [self.connector], x),
        )

    def _position_shapes(self, size: int) -> Positions:
        return Positions(
            self.example(size, 1, dtype=torch.int32), self.example(size, 1, dtype=torch.float32)
        )

    def _positions(self, pack: Pack) -> Positions:
        shapes = self._position_shapes(len(pack.pixels))
        ids = [coordinates(grid) @ [[grid.columns], [1]] for grid in pack.grids]
        return Positions(
            self.padded(ids, shapes.table_ids),
            self.padded(map(np.ones_like, ids), shapes.coefficients),
        )

    def _read_block(self, weights: WeightReader, index: int) -> Block:
        config, name = self.config, f"{PREFIX}.encoder.layers.{index}"
        heads = self.shard.split(config.hidden_size)
        return Block(
            read_layer_norm(weights, f"{name}.layer_norm1", config.norm_eps),
            weights.column_parallel(*((f"{name}.self_attn.{x}_proj", heads) for x in "qkv")),
            weights.row_parallel(f"{name}.self_attn.out_proj", heads),
            weights.mlp(
                read_layer_norm(weights, f"{name}.layer_norm2", config.norm_eps),
                [f"{name}.mlp.fc1"],
                f"{name}.mlp.fc2",
                config.intermediate_size,
                config.activation,
            ),
        )
