"""The blocks that decoders are built from. Their weights have transformers' usual names.

Each block holds one tensor-parallel rank's part of its weights, and returns the whole result on
every rank. The norm before a block and the residual sum after it are part of the call, because
the back ends fuse both into its matrix products.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.checkpoint_formats.reader import ExpertNames
from vlm_server.kernels.layers import Experts, Linear, Mlp, Norm, Rotary
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import Role
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder import rotary
from vlm_server.text_decoder.batch import Batch
from vlm_server.text_decoder.config import LM_HEAD, DecoderConfig


@dataclass(frozen=True)
class Block:
    ops: Backend
    shard: Shard


@dataclass(frozen=True)
class Embedding(Block):
    """The token embeddings, split between the ranks by token id."""

    table: Linear

    @classmethod
    def read(cls, weights: WeightReader, config: DecoderConfig) -> Self:
        name = config.embeddings
        if config.tie_word_embeddings and weights.has(LM_HEAD) and not weights.has(name):
            name = LM_HEAD  # a checkpoint may store a tied table under either name
        role: Role = "head" if config.tie_word_embeddings else "embedding"
        table = weights.for_role(role).table(name, weights.shard.split(config.vocab_size))
        return cls(weights.backend, weights.shard, table)

    def __call__(self, batch: Batch, image_features: Tensor | None = None) -> Tensor:
        """Embeds the text tokens. Image placeholder rows take their row of `image_features`."""
        embed = partial(self.ops.embed, self.table, batch.token_ids, batch.token_mask)
        return self.ops.row_parallel(embed, self.shard, image_features)


@dataclass(frozen=True)
class RotaryEmbedding:
    """Turns positions into the cosines and sines that attention rotates queries and keys by."""

    ops: Backend
    rotary: Rotary

    @classmethod
    def of(cls, ops: Backend, config: DecoderConfig) -> Self:
        scaling, rotary_dim = config.rope_scaling, config.rotary_dim or config.head_dim
        frequencies = rotary.frequencies(rotary_dim, config.rope_theta, scaling)
        axes = rotary.frequency_axes(rotary_dim, config.mrope)
        scale = scaling.attention_factor if isinstance(scaling, rotary.YarnScaling) else 1.0
        placed = ops.place(torch.from_numpy(frequencies)), ops.place(torch.from_numpy(axes))
        return cls(ops, Rotary(*placed, scale))

    def __call__(self, positions: Tensor) -> Tensor:
        return self.ops.rotations(positions, self.rotary)


@dataclass(frozen=True)
class Attention(Block):
    """Grouped-query self-attention over a paged KV cache, split between the ranks by head."""

    norm: Norm
    qkv: Linear
    output: Linear
    scale: float  # multiplies the scores before the softmax
    cache_group: int  # the index of this layer's page table in the batch
    qk_norms: tuple[Norm, Norm] | None = None  # applied to each query and key head before RoPE

    @classmethod
    def read(
        cls,
        weights: WeightReader,
        name: str,
        norm: Norm,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        cache_group: int,
    ) -> Self:
        q, kv = (weights.shard.split_heads(n, head_dim) for n in (num_heads, num_kv_heads))
        parts = (f"{name}.q_proj", q), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)
        qkv = weights.for_role("qkv").column_parallel(*parts)
        output = weights.for_role("attention_output").row_parallel(f"{name}.o_proj", q)
        return cls(weights.backend, weights.shard, norm, qkv, output, head_dim**-0.5, cache_group)

    def __call__(
        self, x: Tensor, rotations: Tensor, cache: Tensor, batch: Batch, residual: Tensor | None
    ) -> Tensor:
        """Computes residual + attention(norm(x)), and stores the new keys and values."""
        ops, paged = self.ops, batch.paged[self.cache_group]
        qkv = ops.qkv(x, self.qkv, self.norm)
        queries = ops.rotate_and_cache(qkv, self.qk_norms, rotations, cache, paged.slots)
        attended = ops.paged_attention(queries, cache, paged, self.scale)
        return ops.row_parallel(partial(ops.linear, attended, self.output), self.shard, residual)


@dataclass(frozen=True)
class GatedMlp(Block):
    """A SwiGLU MLP, split between the ranks along its intermediate size."""

    mlp: Mlp

    @classmethod
    def read(cls, weights: WeightReader, name: str, norm: Norm, intermediate_size: int) -> Self:
        gate_and_up, down = (f"{name}.gate_proj", f"{name}.up_proj"), f"{name}.down_proj"
        mlp = weights.mlp(norm, gate_and_up, down, intermediate_size, "gated_silu")
        return cls(weights.backend, weights.shard, mlp)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Computes residual + mlp(norm(x))."""
        return self.ops.row_parallel(partial(self.ops.mlp, x, self.mlp), self.shard, residual)


@dataclass(frozen=True)
class MixtureOfExperts(Block):
    """A router and its SwiGLU experts.

    Every rank holds a part of every expert, so all ranks have the same work whatever the routing.
    """

    experts: Experts

    @classmethod
    def read(
        cls,
        weights: WeightReader,
        name: str,
        norm: Norm,
        *,
        num_experts: int,
        top_k: int,
        intermediate_size: int,
        renormalize: bool,
    ) -> Self:
        router = weights.unquantized().replicated(f"{name}.gate", num_experts)
        sizes = num_experts, len(norm.weight), intermediate_size
        up, down = read_experts(weights, f"{name}.experts", *sizes)
        experts = Experts(norm, router, up, down, top_k, renormalize)
        return cls(weights.backend, weights.shard, experts)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Computes residual + experts(norm(x))."""
        experts = partial(self.ops.experts, x, self.experts)
        return self.ops.row_parallel(experts, self.shard, residual)


def read_experts(
    weights: WeightReader, name: str, num_experts: int, hidden_size: int, intermediate_size: int
) -> tuple[Linear, Linear]:
    """Reads `Experts.up` and `Experts.down`, stored fused into two tensors or one by one."""
    sizes = hidden_size, intermediate_size
    if not weights.has(f"{name}.0.gate_proj"):
        gate_up, down = f"{name}.gate_up_proj", f"{name}.down_proj"
        return weights.fused_experts(gate_up, down, num_experts, *sizes)
    modules = (f"{name}.{index}" for index in range(num_experts))
    names = [ExpertNames(f"{m}.gate_proj", f"{m}.up_proj", f"{m}.down_proj") for m in modules]
    return weights.separate_experts(names, *sizes)


@dataclass(frozen=True)
class LmHead(Block):
    """The final norm and the projection to logits, split between the ranks by token id."""

    norm: Norm
    projection: Linear
    vocab_size: int

    @classmethod
    def read(
        cls, weights: WeightReader, config: DecoderConfig, norm: Norm, embedding: Embedding
    ) -> Self:
        if config.tie_word_embeddings:
            projection = embedding.table
        else:
            part = weights.shard.split(config.vocab_size)
            projection = weights.for_role("head").column_parallel((LM_HEAD, part))
        return cls(weights.backend, weights.shard, norm, projection, config.vocab_size)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, self.projection, self.norm)
        return self.ops.gather_columns(logits, self.shard, self.vocab_size)
