"""Qwen2-VL's vision encoder: a plain vision transformer with 2-D RoPE, and one merger."""

from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.encoders.blocks import (
    VisionLayers,
    axial_rotary,
    read_layer_norm,
    read_qwen_block,
)
from vlm_server.encoders.encoder import Encoder, Pack
from vlm_server.encoders.patches import coordinates
from vlm_server.encoders.qwen2_vl_config import Qwen2VLVisionConfig
from vlm_server.kernels.graph import Graph, Resumable
from vlm_server.kernels.layers import Linear, Rotary
from vlm_server.kernels.weights import WeightReader


class Embedding(NamedTuple):
    patch_embedding: Linear
    rotary: Rotary


class Graphs(NamedTuple):
    embed: Graph
    block: Graph
    merger: Graph


class Qwen2VLEncoder(Encoder[Qwen2VLVisionConfig, Graphs]):
    def __init__(self, config: Qwen2VLVisionConfig, weights: WeightReader) -> None:
        super().__init__(config, weights)
        self.layers = VisionLayers(config, weights)
        exact, merger = weights.unquantized(), f"{config.prefix}.merger"
        unbiased = exact.with_biases_in(())
        self.embedding = Embedding(
            unbiased.replicated(f"{config.prefix}.patch_embed.proj", config.hidden_size),
            axial_rotary(self.ops, config.head_dim, config.rope_theta),
        )
        names = (f"{config.prefix}.blocks.{n}" for n in range(config.num_layers))
        self.blocks = [
            read_qwen_block(weights, name, config, ("fc1", "fc2"), config.activation)
            for name in names
        ]
        self.merger = weights.unquantized("w16a16").mlp(
            read_layer_norm(exact, f"{merger}.ln_q", config.norm_eps),
            [f"{merger}.mlp.0"],
            f"{merger}.mlp.2",
            config.merged_size,
            "gelu",
        )

    def forward(self, graphs: Graphs, pack: Pack) -> Resumable[list[Tensor]]:
        shape = self.example(len(pack.pixels), 2, dtype=torch.int32)
        positions = self.padded(map(coordinates, pack.grids), shape)
        bounds = self.attention_bounds((grid.patches for grid in pack.grids), pack)
        x, rotations = graphs.embed(self.embedding, pack.pixels, positions, filled=pack.filled)
        for n, block in enumerate(self.blocks):
            x = yield from self.run_layer(n, graphs.block, block, x, rotations, bounds, pack=pack)
        return [graphs.merger(self.merger, x, filled=pack.filled)]

    def embed(
        self, embedding: Embedding, pixels: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = self.ops.linear(pixels, embedding.patch_embedding)
        rotations = self.ops.rotations(positions, embedding.rotary)
        return self.ops.tap("patch embedding", x), self.ops.tap("vision rotary angles", rotations)

    def compile(self, size: int) -> Graphs:
        pixels = self.example(size, self.config.values_per_patch)
        x = self.example(size, self.config.hidden_size)
        rotations = self.example(size, self.config.head_dim, dtype=torch.float32)
        positions = bounds = self.example(size, 2, dtype=torch.int32)
        return Graphs(
            self.compile_stage(self.embed, [self.embedding], pixels, positions),
            self.compile_stage(self.layers.block, self.blocks, x, rotations, bounds),
            self.compile_stage(self.layers.mlp_merger, [self.merger], x),
        )
