"""The blocks of Gemma 4's decoder.

Each starts with its own norm, and returns the sum over the ranks without the residual, because
another norm comes first.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from vlm_server.kernels.layers import Experts, Linear, Mlp, Norm
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.batch import Batch
from vlm_server.text_decoder.blocks import Block, MixtureOfExperts, read_experts
from vlm_server.text_decoder.gemma4_config import Gemma4Config


@dataclass(frozen=True)
class Attention(Block):
    """Attention with normed heads and unscaled scores, over its own cache or an earlier layer's.

    The window and the two-way attention within an image are in the batch's key bounds.
    """

    norm: Norm
    projection: Linear  # to queries, and to keys and values if the layer has its own cache
    query_norm: Norm
    kv_norms: tuple[Norm, Norm] | None  # None if the layer reads another's cache
    output: Linear
    cache_index: int
    cache_group: int  # the index of that cache's page table in the batch

    @classmethod
    def read(cls, weights: WeightReader, config: Gemma4Config, index: int, group: int) -> Self:
        layer, layer_type = config.layer_name(index), config.layer_types[index]
        name, eps, head_dim = f"{layer}.self_attn", config.norm_eps, layer_type.head_dim
        q = weights.shard.split_heads(config.num_heads, head_dim)
        parts, kv_norms = [(f"{name}.q_proj", q)], None
        if index in config.body:
            kv = weights.shard.split_heads(layer_type.num_kv_heads, head_dim)
            values = "k_proj" if layer_type.k_eq_v else "v_proj"
            parts += [(f"{name}.k_proj", kv), (f"{name}.{values}", kv)]
            key_norm = weights.norm(f"{name}.k_norm", eps)
            kv_norms = key_norm, Norm(weights.backend.place(torch.ones(head_dim)), None, eps)
        else:
            weights.skip(f"{name}.k_", f"{name}.v_")  # the published checkpoints store them
        return cls(
            weights.backend,
            weights.shard,
            norm=weights.norm(f"{layer}.input_layernorm", eps),
            projection=weights.for_role("qkv").column_parallel(*parts),
            query_norm=weights.norm(f"{name}.q_norm", eps),
            kv_norms=kv_norms,
            output=weights.for_role("attention_output").row_parallel(f"{name}.o_proj", q),
            cache_index=config.cache_owner(index),
            cache_group=group,
        )

    def __call__(self, x: Tensor, rotations: Tensor, caches: list[Tensor], batch: Batch) -> Tensor:
        ops, cache, paged = self.ops, caches[self.cache_index], batch.paged[self.cache_group]
        heads = ops.qkv(x, self.projection, self.norm)
        if self.kv_norms is None:
            queries = ops.rotate(heads, self.query_norm, rotations)
        else:
            norms = self.query_norm, *self.kv_norms
            queries = ops.rotate_and_cache(heads, norms, rotations, cache, paged.slots)
        attended = ops.paged_attention(queries, cache, paged, 1.0)
        return ops.row_parallel(partial(ops.linear, attended, self.output), self.shard, None)


@dataclass(frozen=True)
class DenseMlp(Block):
    """A GeGLU MLP."""

    mlp: Mlp

    @classmethod
    def read(cls, weights: WeightReader, config: Gemma4Config, index: int) -> Self:
        layer = config.layer_name(index)
        norm = weights.norm(f"{layer}.pre_feedforward_layernorm", config.norm_eps)
        gate, up, down = (f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down"))
        mlp = weights.mlp(norm, (gate, up), down, config.mlp_size(index), "gated_gelu_tanh")
        return cls(weights.backend, weights.shard, mlp)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.row_parallel(partial(self.ops.mlp, x, self.mlp), self.shard, None)


@dataclass(frozen=True)
class MlpBesideExperts(Block):
    """The sum of a dense MLP and a mixture of experts, each with a norm before and after it."""

    dense: DenseMlp
    dense_norm: Norm
    experts: MixtureOfExperts
    experts_norm: Norm

    @classmethod
    def read(cls, weights: WeightReader, config: Gemma4Config, index: int) -> Self:
        ops, layer, eps = weights.backend, config.layer_name(index), config.norm_eps
        count, hidden_size = config.num_experts, config.hidden_size
        dense = DenseMlp.read(weights, config, index)
        sizes = count, hidden_size, config.moe_intermediate_size
        router_scale = read_vector(weights, f"{layer}.router.scale", hidden_size)
        # Some exports for vLLM store the experts one by one, under its name for them.
        parent = f"{layer}.moe" if weights.has(f"{layer}.moe.experts.0.gate_proj") else layer
        experts = Experts(
            weights.norm(f"{layer}.pre_feedforward_layernorm_2", eps),
            weights.unquantized().replicated(f"{layer}.router.proj", count),
            *read_experts(weights, f"{parent}.experts", *sizes),
            top_k=config.experts_per_token,
            activation="gated_gelu_tanh",
            router_norm=Norm(ops.place(router_scale * hidden_size**-0.5), None, eps),
            expert_scales=ops.place(
                read_vector(weights, f"{layer}.router.per_expert_scale", count)
            ),
        )
        return cls(
            ops,
            weights.shard,
            dense,
            weights.norm(f"{layer}.post_feedforward_layernorm_1", eps),
            MixtureOfExperts(ops, weights.shard, experts),
            weights.norm(f"{layer}.post_feedforward_layernorm_2", eps),
        )

    def __call__(self, x: Tensor) -> Tensor:
        dense = self.ops.normalize(self.dense(x), self.dense_norm)
        return self.ops.normalize(self.experts(x, None), self.experts_norm, residual=dense)


@dataclass(frozen=True)
class PerLayerEmbedding(Block):
    """Makes the per-layer inputs of some consecutive layers, as [rows, layers * input size].

    Each is the sum of a token's row in a table and a normed projection of its embedding, divided
    by sqrt(2). Every rank computes all of them.
    """

    projection: Linear
    norm: Norm
    columns: TensorSlice  # these layers' part of the table

    @classmethod
    def read(cls, weights: WeightReader, config: Gemma4Config, layers: range) -> Self:
        size, prefix = config.per_layer_input_size, config.prefix
        columns = TensorSlice(layers.start * size, len(layers) * size, config.num_layers * size)
        weights = weights.for_role("per_layer_input")
        projection = weights.column_parallel((f"{prefix}.per_layer_model_projection", columns))
        # Dividing a norm's input by sqrt(hidden_size) is the same as multiplying its eps.
        eps = config.norm_eps * config.hidden_size
        norm = weights.norm(f"{prefix}.per_layer_projection_norm", eps)
        return cls(weights.backend, weights.shard, projection, norm, columns)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        assert batch.host_embeddings is not None
        looked_up = self.ops.columns(batch.host_embeddings, self.columns.start, self.columns.length)
        projected = self.ops.linear(embeddings, self.projection)
        return self.ops.normalize(projected, self.norm, residual=looked_up, scale=2**-0.5)


@dataclass(frozen=True)
class PerLayerInput(Block):
    """Gates a layer's own input by the hidden state, and projects it to the hidden size.

    Its two matrices are small, so every rank holds them whole and no sum is needed.
    """

    gate: Linear
    projection: Linear
    post_norm: Norm  # for the caller to apply to the result
    first_column: int  # of this layer, in the result of its `PerLayerEmbedding`

    @classmethod
    def read(cls, weights: WeightReader, config: Gemma4Config, index: int, first: int) -> Self:
        """`first` is the first layer of the `PerLayerEmbedding` that this layer reads."""
        layer, size = config.layer_name(index), config.per_layer_input_size
        weights = weights.for_role("per_layer_input")
        gate = weights.replicated(f"{layer}.per_layer_input_gate", size)
        projection = weights.replicated(f"{layer}.per_layer_projection", config.hidden_size)
        norm = weights.norm(f"{layer}.post_per_layer_input_norm", config.norm_eps)
        return cls(weights.backend, weights.shard, gate, projection, norm, (index - first) * size)

    def __call__(self, x: Tensor, per_layer_inputs: Tensor) -> Tensor:
        ops = self.ops
        inputs = ops.columns(per_layer_inputs, self.first_column, self.gate.outputs)
        return ops.linear(ops.gate(inputs, ops.linear(x, self.gate), "gelu_tanh"), self.projection)


def read_vector(weights: WeightReader, name: str, size: int) -> Tensor:
    """Reads a tensor that belongs to no linear layer or norm, in float32 on the host."""
    return weights.float32(name, TensorSlice(0, size, size))
