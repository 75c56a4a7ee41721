"""A Llama-style decoder over a paged KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend, Linear, Mlp, Norm, Rotary, Sampling
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.text_decoder.positions import frequency_axes


class Batch(NamedTuple):
    """Some sequences with the same number of new tokens each: one row a token."""

    token_ids: Tensor  # [rows, 1]
    token_shares: Tensor  # [rows, 1]: 1, or 0 where the row's embedding is given
    positions: Tensor  # [rows, 3]
    slots: Tensor  # [rows]: where each row's key and value go
    page_table: Tensor  # [sequences, pages]
    starts: Tensor  # [sequences]: tokens already in the cache


class Layer(NamedTuple):
    norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    output: Linear
    mlp: Mlp


class Decoder:
    def __init__(self, config: DecoderConfig, ops: Backend, weights: WeightReader) -> None:
        self.ops = ops
        self.embeddings = weights.linear(f"{config.prefix}.embed_tokens")
        self.layers = [_read_layer(config, weights, index) for index in range(config.layers)]
        self.final_norm = weights.norm(f"{config.prefix}.norm", config.norm_eps)
        self.head = weights.linear(config.head_name) if config.head_name else self.embeddings
        self.rotary = Rotary(
            1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim),
            torch.from_numpy(frequency_axes(config.head_dim, config.mrope_sections)),
        )

    def forward(self, caches: list[Tensor], batch: Batch, *additions: Tensor) -> Tensor:
        """Hidden states. The first addition joins the embeddings; each other follows a layer."""
        ops = self.ops
        given = additions[0] if additions else None
        x = ops.embed(self.embeddings, batch.token_ids, batch.token_shares, given)
        rotations = ops.rotations(batch.positions, self.rotary)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            qkv = ops.linear(x, layer.qkv, layer.norm)
            queries = ops.rotate_and_cache(qkv, layer.head_norms, rotations, cache, batch.slots)
            attended = ops.paged_attention(queries, cache, batch.page_table, batch.starts)
            x = ops.linear(attended, layer.output, residual=x)
            x = ops.mlp(x, layer.mlp, residual=x)
            if 1 + index < len(additions):
                x = ops.add(x, additions[1 + index])
        return x

    def next_tokens(self, hidden: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        return self.ops.sample(self.ops.linear(hidden, self.head, self.final_norm), sampling)


def _read_layer(config: DecoderConfig, weights: WeightReader, index: int) -> Layer:
    layer = f"{config.prefix}.layers.{index}"

    def norm(name: str) -> Norm:
        return weights.norm(f"{layer}.{name}", config.norm_eps)

    return Layer(
        norm("input_layernorm"),
        weights.linear(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
        (norm("self_attn.q_norm"), norm("self_attn.k_norm")) if config.normalises_heads else None,
        weights.linear(f"{layer}.self_attn.o_proj"),
        weights.mlp(
            norm("post_attention_layernorm"),
            (f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
            f"{layer}.mlp.down_proj",
            "gated_silu",
        ),
    )
