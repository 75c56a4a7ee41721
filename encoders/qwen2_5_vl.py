"""Qwen2.5-VL's vision encoder: 2-D RoPE, RMS norms, gated MLPs and attention within windows.

Patches are sorted by window on the host, which makes each window a run of rows. Windowed and full
blocks then differ only in their attention bounds. The last stage restores the tokens' order.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_server.encoders.blocks import Block, VisionLayers, axial_rotary, read_fused_qkv
from vlm_server.encoders.encoder import Encoder, Pack
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.patches import coordinates
from vlm_server.encoders.qwen2_5_vl_config import Qwen25VLVisionConfig
from vlm_server.kernels.graph import Graph, Resumable
from vlm_server.kernels.layers import Linear, Mlp, Rotary
from vlm_server.kernels.weights import WeightReader

# The norms and the patch embedding have no bias.
BIASED_LAYERS = "attn.qkv", "attn.proj", "gate_proj", "up_proj", "down_proj", "mlp.0", "mlp.2"


class Embedding(NamedTuple):
    patch_embedding: Linear
    rotary: Rotary


class Windows(NamedTuple):
    """One view's patches, sorted by window."""

    patch_order: NDArray[np.int64]  # the original index of each sorted patch
    coordinates: NDArray[np.int32]  # the row and the column of each sorted patch
    lengths: NDArray[np.int64]  # the number of patches in each window
    token_rows: NDArray[np.int64]  # the sorted index of each original token


class Inputs(NamedTuple):
    coordinates: Tensor  # [rows, 2]
    view_bounds: Tensor  # [rows, 2]
    window_bounds: Tensor  # [rows, 2]
    token_rows: Tensor  # [tokens]: the row of the merger's output that holds each token


class Graphs(NamedTuple):
    embed: Graph
    block: Graph
    merge: Graph


class Qwen25VLEncoder(Encoder[Qwen25VLVisionConfig, Graphs]):
    def __init__(self, config: Qwen25VLVisionConfig, weights: WeightReader) -> None:
        super().__init__(config, weights)
        self.layers = VisionLayers(config, weights)
        weights = weights.with_biases_in(BIASED_LAYERS)
        exact, merger = weights.unquantized(), f"{config.prefix}.merger"
        self.embedding = Embedding(
            exact.replicated(f"{config.prefix}.patch_embed.proj", config.hidden_size),
            axial_rotary(self.ops, config.head_dim, config.rope_theta),
        )
        self.blocks = [self._read_block(weights, index) for index in range(config.num_layers)]
        self.merger = weights.unquantized("w16a16").mlp(
            exact.norm(f"{merger}.ln_q", config.norm_eps),
            [f"{merger}.mlp.0"],
            f"{merger}.mlp.2",
            config.merged_size,
            "gelu",
        )
        # The last result is cached, because all of a video's views have the same grid.
        self._windows = lru_cache(1)(partial(sort_into_windows, side=config.window_side))

    def forward(self, graphs: Graphs, pack: Pack) -> Resumable[list[Tensor]]:
        filled, inputs = pack.filled, self._inputs(pack)
        x, rotations = graphs.embed(self.embedding, pack.pixels, inputs.coordinates, filled=filled)
        for n, block in enumerate(self.blocks):
            is_full = n in self.config.full_attention_blocks
            bounds = inputs.view_bounds if is_full else inputs.window_bounds
            x = yield from self.run_layer(n, graphs.block, block, x, rotations, bounds, pack=pack)
        return [graphs.merge(self.merger, x, inputs.token_rows, filled=filled)]

    def embed(
        self, embedding: Embedding, pixels: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = self.ops.linear(pixels, embedding.patch_embedding)
        rotations = self.ops.rotations(positions, embedding.rotary)
        return self.ops.tap("patch embedding", x), self.ops.tap("vision rotary angles", rotations)

    def merge(self, merger: Mlp, x: Tensor, token_rows: Tensor) -> Tensor:
        return self.ops.gather_rows(self.layers.mlp_merger(merger, x), token_rows)

    def reorder_patches(self, grid: Grid, patches: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return patches[self._windows(grid).patch_order]

    def compile(self, size: int) -> Graphs:
        config, shapes = self.config, self._input_shapes(size)
        pixels = self.example(size, config.values_per_patch)
        x = self.example(size, config.hidden_size)
        rotations = self.example(size, config.head_dim, dtype=torch.float32)
        return Graphs(
            self.compile_stage(self.embed, [self.embedding], pixels, shapes.coordinates),
            self.compile_stage(self.layers.block, self.blocks, x, rotations, shapes.view_bounds),
            self.compile_stage(self.merge, [self.merger], x, shapes.token_rows),
        )

    def _input_shapes(self, size: int) -> Inputs:
        pairs = self.example(size, 2, dtype=torch.int32)
        tokens = self.example(size // self.config.merge_size**2, dtype=torch.int32)
        return Inputs(pairs, pairs, pairs, tokens)

    def _inputs(self, pack: Pack) -> Inputs:
        shapes = self._input_shapes(len(pack.pixels))
        views = [self._windows(grid) for grid in pack.grids]
        firsts = np.cumsum([0, *(grid.tokens for grid in pack.grids)])
        token_rows = (firsts[n] + view.token_rows for n, view in enumerate(views))
        return Inputs(
            self.padded((view.coordinates for view in views), shapes.coordinates),
            self.attention_bounds((grid.patches for grid in pack.grids), pack),
            self.attention_bounds((n for view in views for n in view.lengths), pack),
            self.padded(token_rows, shapes.token_rows),
        )

    def _read_block(self, weights: WeightReader, index: int) -> Block:
        config, name = self.config, f"{self.config.prefix}.blocks.{index}"
        return Block(
            weights.norm(f"{name}.norm1", config.norm_eps),
            read_fused_qkv(weights, f"{name}.attn.qkv", config.hidden_size),
            weights.row_parallel(f"{name}.attn.proj", self.shard.split(config.hidden_size)),
            weights.mlp(
                weights.norm(f"{name}.norm2", config.norm_eps),
                [f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"],
                f"{name}.mlp.down_proj",
                config.intermediate_size,
                "gated_silu",
            ),
        )


def sort_into_windows(grid: Grid, side: int) -> Windows:
    """Groups a view's tokens into squares of `side`, which are smaller at the right and bottom."""
    window_row, window_column = np.indices(grid.merged).reshape(2, -1) // side
    window = window_row * (window_column.max() + 1) + window_column
    token_order, patches_per_token = np.argsort(window, kind="stable"), grid.merge_size**2
    patch_order = np.arange(grid.patches).reshape(-1, patches_per_token)[token_order].ravel()
    return Windows(
        patch_order,
        coordinates(grid)[patch_order],
        np.bincount(window) * patches_per_token,
        np.argsort(token_order),
    )
