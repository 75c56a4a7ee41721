"""The layers that several vision encoders are built from, and the readers of their weights."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.encoders.config import MlpActivation, VisionConfig
from vlm_server.kernels.backend import Backend
from vlm_server.kernels.layers import Linear, Mlp, Norm, Rotary
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.weights import WeightReader


class Block(NamedTuple):
    """The weights of one pre-norm transformer block."""

    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp: Mlp


class VisionLayers:
    """Forward passes of the shared layers, on one tensor-parallel rank."""

    def __init__(self, config: VisionConfig, weights: WeightReader) -> None:
        self._config, self._ops, self._shard = config, weights.backend, weights.shard
        self._weight_format = weights.weight_format

    def block(self, block: Block, x: Tensor, rotations: Tensor | None, bounds: Tensor) -> Tensor:
        """Applies bidirectional attention within `bounds` and then the MLP, each as a residual."""
        ops, shard = self._ops, self._shard
        qkv = ops.qkv(x, block.qkv, block.attention_norm)
        num_heads = self._config.num_heads // shard.tp_size
        attended = ops.packed_attention(qkv, num_heads, rotations, bounds, self._weight_format)
        x = ops.row_parallel(partial(ops.linear, attended, block.output), shard, residual=x)
        x = ops.tap("vision block {} attention", x)
        x = ops.row_parallel(partial(ops.mlp, x, block.mlp), shard, residual=x)
        return ops.tap("vision block {} MLP", x)

    def merge_patches(self, x: Tensor) -> Tensor:
        """Joins the rows of each token's patches into one row."""
        return x.view(x.shape[0] // self._config.merge_size**2, self._config.merged_size)

    def mlp_merger(self, merger: Mlp, x: Tensor) -> Tensor:
        """Turns patches into tokens with an MLP.

        A norm as wide as a patch is applied to each patch. A wider one covers the merged row.
        """
        mlp = partial(self._ops.mlp, self.merge_patches(x), merger)
        return self._ops.row_parallel(mlp, self._shard, residual=None)


def read_layer_norm(weights: WeightReader, name: str, eps: float) -> Norm:
    """Reads a LayerNorm. The bias is required, since the ops treat a norm without one as RMS."""
    norm = weights.norm(name, eps)
    if norm.bias is None:
        raise ValueError(f"the checkpoint has no tensor named {name}.bias")
    return norm


def read_fused_qkv(weights: WeightReader, name: str, hidden_size: int) -> Linear:
    """Reads this rank's heads from one matrix that holds all queries, then keys, then values."""
    start, length, _ = weights.shard.split(hidden_size)
    thirds = (TensorSlice(start + n * hidden_size, length, 3 * hidden_size) for n in range(3))
    return weights.column_parallel(*((name, third) for third in thirds))


def read_qwen_block(
    weights: WeightReader,
    name: str,
    config: VisionConfig,
    mlp_names: tuple[str, str],
    activation: MlpActivation,
) -> Block:
    """Reads a block with LayerNorms and a fused QKV. `mlp_names` are the MLP's two layers."""
    up, down = (f"{name}.mlp.{layer}" for layer in mlp_names)
    return Block(
        read_layer_norm(weights, f"{name}.norm1", config.norm_eps),
        read_fused_qkv(weights, f"{name}.attn.qkv", config.hidden_size),
        weights.row_parallel(f"{name}.attn.proj", weights.shard.split(config.hidden_size)),
        weights.mlp(
            read_layer_norm(weights, f"{name}.norm2", config.norm_eps),
            [up],
            down,
            config.intermediate_size,
            activation,
        ),
    )


def axial_rotary(ops: Backend, head_dim: int, theta: float) -> Rotary:
    """Returns 2-D RoPE: half of the frequencies follow the patch's row, and half its column."""
    half = head_dim // 2
    frequencies = 1 / theta ** (torch.arange(0, half, 2) / half)
    axes = torch.arange(2, dtype=torch.int32).repeat_interleave(len(frequencies))
    return Rotary(ops.place(frequencies.repeat(2)), ops.place(axes))
