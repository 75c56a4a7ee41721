"""A Llama-style decoder over a paged KV cache. A rank holds some heads, and some of each width."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.backend import Experts, Linear, Mlp, Norm, Rotary, SamplingTensors
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.batch import Batch
from vlm_server.text_decoder.config import LM_HEAD, DecoderConfig
from vlm_server.text_decoder.positions import frequencies, frequency_axes


class Layer(NamedTuple):
    norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    output: Linear
    mlp: Mlp | Experts


class Decoder:
    def __init__(self, config: DecoderConfig, weights: WeightReader) -> None:
        self.config, self.ops, self.shard = config, weights.backend, weights.shard
        self.vocab_slice = own = self.shard.split(config.vocab_size)
        weights = weights.with_biases_in(config.biased_layers)
        # A checkpoint may store a tied table under either name.
        only_head = (
            config.tie_word_embeddings
            and weights.has(LM_HEAD)
            and not weights.has(config.embeddings)
        )
        self.embeddings = weights.table(LM_HEAD if only_head else config.embeddings, own)
        self.layers = [_read_layer(config, weights, index) for index in range(config.num_layers)]
        self.final_norm = weights.norm(f"{config.prefix}.norm", config.norm_eps)
        self.head = (
            self.embeddings
            if config.tie_word_embeddings
            else weights.column_parallel((LM_HEAD, own))
        )
        rotary = frequencies(config), frequency_axes(config.head_dim, config.mrope_sections)
        rates, axes = (self.ops.place(torch.from_numpy(array)) for array in rotary)
        self.rotary = Rotary(rates, axes)

    def forward(self, caches: list[Tensor], batch: Batch, *additions: Tensor) -> Tensor:
        """Hidden states. The first addition joins the embeddings; each other follows a layer."""
        ops, shard, (paged,) = self.ops, self.shard, batch.paged
        embed = partial(ops.embed, self.embeddings, batch.token_ids, batch.token_mask)
        x = ops.row_parallel(embed, shard, residual=additions[0] if additions else None)
        rotations = ops.rotations(batch.positions, self.rotary)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            qkv = ops.qkv(x, layer.qkv, layer.norm)
            queries = ops.rotate_and_cache(qkv, layer.head_norms, rotations, cache, paged.slots)
            attended = ops.paged_attention(queries, cache, paged, self.config.head_dim**-0.5)
            x = ops.row_parallel(partial(ops.linear, attended, layer.output), shard, residual=x)
            mlp: Callable[..., Tensor] = ops.experts if self.config.num_experts else ops.mlp
            x = ops.row_parallel(partial(mlp, x, layer.mlp), shard, residual=x)
            if 1 + index < len(additions):
                x = ops.add(x, additions[1 + index])
        return x

    def next_tokens(self, hidden: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        logits = self.ops.linear(hidden, self.head, self.final_norm)
        return self.ops.sample(
            self.ops.gather_columns(logits, self.shard, self.config.vocab_size), sampling
        )


def _read_layer(config: DecoderConfig, weights: WeightReader, index: int) -> Layer:
    layer = f"{config.prefix}.layers.{index}"
    q, kv = (
        weights.shard.split_heads(n, config.head_dim)
        for n in (config.num_heads, config.num_kv_heads)
    )

    def norm(name: str) -> Norm:
        return weights.norm(f"{layer}.{name}", config.norm_eps)

    return Layer(
        norm("input_layernorm"),
        weights.column_parallel(
            (f"{layer}.self_attn.q_proj", q),
            (f"{layer}.self_attn.k_proj", kv),
            (f"{layer}.self_attn.v_proj", kv),
        ),
        (norm("self_attn.q_norm"), norm("self_attn.k_norm")) if config.qk_norm else None,
        weights.row_parallel(f"{layer}.self_attn.o_proj", q),
        _read_mlp(config, weights, norm("post_attention_layernorm"), f"{layer}.mlp"),
    )


def _read_mlp(config: DecoderConfig, weights: WeightReader, norm: Norm, name: str) -> Mlp | Experts:
    if config.num_experts:
        return weights.experts(
            norm, name, config.num_experts, config.experts_per_token, config.intermediate_size
        )
    up = f"{name}.gate_proj", f"{name}.up_proj"
    return weights.mlp(norm, up, f"{name}.down_proj", config.intermediate_size, "gated_silu")
