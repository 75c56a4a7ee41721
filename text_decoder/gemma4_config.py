"""The config of Gemma 4's decoder, without torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.kernels.specs import (
    AttentionSpec,
    FullAttentionCache,
    HostTableSpec,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
    SlidingWindowCache,
    WeightFormat,
)
from vlm_server.text_decoder import rotary
from vlm_server.text_decoder.config import DecoderConfig


class ProportionalRope(NamedTuple):
    """RoPE that pairs channels across the whole head, and turns only the first pairs."""

    theta: float
    proportion: float = 1.0  # of the pairs that turn
    factor: float = 1.0  # divides the frequencies

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        frequencies = rotary.frequencies(head_dim, self.theta, None) / np.float32(self.factor)
        frequencies[int(self.proportion * head_dim // 2) :] = 0
        return frequencies


class LayerType(NamedTuple):
    """The attention of the sliding layers, or of the global ones."""

    num_kv_heads: int
    head_dim: int
    rope: ProportionalRope
    window: int | None  # None in global layers
    k_eq_v: bool  # `k_proj` also gives the values

    @property
    def name(self) -> str:
        return "sliding" if self.window else "global"


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(DecoderConfig):
    """A decoder of sliding and global layers. The inherited head sizes are the first layer's."""

    layer_types: tuple[LayerType, ...]  # one for each layer
    bidirectional_images: bool  # in sliding layers, an image's token attends to its whole image
    logit_cap: float | None

    # 26B-A4B has experts beside each layer's dense MLP.
    num_experts: int = 0
    experts_per_token: int = 0
    moe_intermediate_size: int = 0

    # E2B and E4B give each layer an input of its own, and their last layers share KV caches.
    per_layer_input_size: int = 0
    per_layer_vocab_size: int = 0
    pad_token_id: int = 0  # an image's tokens take this token's per-layer embedding
    num_kv_shared_layers: int = 0
    double_wide_mlp: bool = False  # in the layers that share KV

    @property
    def body(self) -> range:
        """The layers that have their own KV caches."""
        return range(self.num_layers - self.num_kv_shared_layers)

    @property
    def tail(self) -> range:
        """The layers that read another layer's KV cache."""
        return range(len(self.body), self.num_layers)

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}.layers.{index}"

    def cache_owner(self, index: int) -> int:
        """Gives the layer whose cache this one reads: itself, or the body's last of its type."""
        if index in self.body:
            return index
        return max(n for n in self.body if self.layer_types[n] == self.layer_types[index])

    def mlp_size(self, index: int) -> int:
        return self.intermediate_size * (2 if self.double_wide_mlp and index in self.tail else 1)

    @property
    def tp_sizes(self) -> list[int]:
        counts = {layer_type.num_kv_heads for layer_type in self.layer_types}
        return [n for n in super().tp_sizes if all(kv % n == 0 or n % kv == 0 for kv in counts)]

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        spec = super().spec(tp_size, weight_format)
        if not (size := self.per_layer_input_size):
            return spec
        projection = self._per_layer_projection_spec(self.body, weight_format)
        table = HostTableSpec(
            f"{self.prefix}.embed_tokens_per_layer.weight",
            num_rows=self.per_layer_vocab_size,
            width=self.num_layers * size,
            placeholder_row=self.pad_token_id,
            scale=math.sqrt(size),
        )
        return spec._replace(
            others=(*spec.others, projection), host_table=table
        ).with_role_formats()

    def layer_spec(self, index: int, tp_size: int, weight_format: WeightFormat) -> LayerSpec:
        layer_type, is_tail = self.layer_types[index], index in self.tail
        head_dim, window = layer_type.head_dim, layer_type.window
        num_heads = self.num_heads // tp_size
        num_kv_heads = math.ceil(layer_type.num_kv_heads / tp_size)
        query_size, kv_size = num_heads * head_dim, 0 if is_tail else num_kv_heads * head_dim
        matrices = (
            MatrixSpec("qkv", query_size + 2 * kv_size, self.hidden_size, weight_format),
            MatrixSpec("attention_output", self.hidden_size, query_size, weight_format),
            *self.mlp_spec(index, tp_size, weight_format),
            *self._per_layer_input_spec(index, weight_format),
        )
        cache = (
            SlidingWindowCache(num_kv_heads, head_dim, window, self.bidirectional_images)
            if window
            else FullAttentionCache(num_kv_heads, head_dim)
        )
        attention = AttentionSpec(num_heads, num_kv_heads, head_dim, window)
        return LayerSpec(matrices, attention, None if is_tail else cache, is_tail)

    def mlp_spec(
        self, index: int, tp_size: int, weight_format: WeightFormat
    ) -> tuple[MatrixSpec, ...]:
        size = math.ceil(self.mlp_size(index) / tp_size)
        dense = (
            MatrixSpec("mlp_up", 2 * size, self.hidden_size, weight_format),
            MatrixSpec("mlp_down", self.hidden_size, size, weight_format),
        )
        if not self.num_experts:
            return dense
        size = math.ceil(self.moe_intermediate_size / tp_size)
        experts = self.num_experts, self.experts_per_token
        return (
            *dense,
            MatrixSpec("router", self.num_experts, self.hidden_size, "bf16"),
            MatrixSpec("mlp_up", 2 * size, self.hidden_size, weight_format, *experts),
            MatrixSpec("mlp_down", self.hidden_size, size, weight_format, *experts),
        )

    def _per_layer_input_spec(
        self, index: int, weight_format: WeightFormat
    ) -> Iterator[MatrixSpec]:
        if size := self.per_layer_input_size:
            yield MatrixSpec("per_layer_input", size, self.hidden_size, weight_format)
            yield MatrixSpec("per_layer_input", self.hidden_size, size, weight_format)
            if index == self.tail.start:  # listed here because it runs only on the tail's rows
                yield self._per_layer_projection_spec(self.tail, weight_format)

    def _per_layer_projection_spec(self, layers: range, weight_format: WeightFormat) -> MatrixSpec:
        outputs = len(layers) * self.per_layer_input_size
        return MatrixSpec("per_layer_input", outputs, self.hidden_size, weight_format)
