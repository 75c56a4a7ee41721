"""Qwen3.5's blocks: gated attention, Gated DeltaNet, and experts beside a shared expert."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor

from vlm_server.kernels.layers import DeltaRule, Experts, Linear, Mlp, Norm
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.specs import is_quantized
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.batch import Batch
from vlm_server.text_decoder.blocks import Block, GatedMlp, MixtureOfExperts
from vlm_server.text_decoder.qwen3_5_config import Qwen35Config, Qwen35MoeConfig


def read_norm(weights: WeightReader, name: str, size: int, eps: float, offset: float = 1) -> Norm:
    """Loads an RMSNorm that multiplies by offset + weight, a sum that bfloat16 would round."""
    weight = weights.float32(f"{name}.weight", TensorSlice(0, size, size))
    return Norm(weights.backend.place(offset + weight), None, eps)


@dataclass(frozen=True)
class GatedAttention(Block):
    """Grouped-query attention whose result is multiplied by a sigmoid gate, channel by channel."""

    norm: Norm
    qkv: Linear
    gate: Linear
    output: Linear
    qk_norms: tuple[Norm, Norm]
    scale: float

    @classmethod
    def read(cls, weights: WeightReader, name: str, norm: Norm, config: Qwen35Config) -> Self:
        dim, eps, shard = config.head_dim, config.norm_eps, weights.shard
        q, kv = (shard.split_heads(n, dim) for n in (config.num_heads, config.num_kv_heads))
        # In q_proj, each head's query rows are followed by its gate rows.
        per_head = [
            (f"{name}.q_proj", TensorSlice(start, dim, 2 * q.full_size))
            for start in range(2 * q.start, 2 * (q.start + q.length), dim)
        ]
        queries, gates = per_head[0::2], per_head[1::2]
        keys_and_values = (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)
        q_norm, k_norm = (read_norm(weights, f"{name}.{x}_norm", dim, eps) for x in "qk")
        return cls(
            weights.backend,
            shard,
            norm,
            qkv=weights.for_role("qkv").column_parallel(*queries, *keys_and_values),
            gate=weights.for_role("attention_gate").column_parallel(*gates),
            output=weights.for_role("attention_output").row_parallel(f"{name}.o_proj", q),
            qk_norms=(q_norm, k_norm),
            scale=dim**-0.5,
        )

    def __call__(
        self, x: Tensor, rotations: Tensor, cache: Tensor, batch: Batch, residual: Tensor | None
    ) -> Tensor:
        """Computes residual + attention(norm(x)), and stores the new keys and values."""
        ops, paged = self.ops, batch.paged[0]
        qkv, gate = ops.qkv(x, self.qkv, self.norm), ops.linear(x, self.gate, self.norm)
        queries = ops.rotate_and_cache(qkv, self.qk_norms, rotations, cache, paged.slots)
        gated = ops.gate(ops.paged_attention(queries, cache, paged, self.scale), gate, "sigmoid")
        return ops.row_parallel(partial(ops.linear, gated, self.output), self.shard, residual)


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    """Linear attention by the gated delta rule (arXiv:2412.06464).

    A rank holds some key heads, and the value heads that share them.
    """

    norm: Norm
    qkv: Linear
    # The output gate z, and the inputs b and a of each head's write rate and decay. They are one
    # matrix, unless z is quantized: an error in a decay would compound from token to token.
    zba: tuple[Linear, ...]
    output: Linear
    conv_taps: Tensor  # [taps, channels]
    rule: DeltaRule

    @classmethod
    def read(cls, weights: WeightReader, name: str, norm: Norm, config: Qwen35Config) -> Self:
        ops, shard, value_dim = weights.backend, weights.shard, config.linear_value_head_dim
        keys = shard.split_heads(config.linear_num_key_heads, config.linear_key_head_dim)
        values = shard.split_heads(config.linear_num_value_heads, value_dim)
        heads = shard.split(config.linear_num_value_heads)
        # in_proj_qkv and conv1d hold all queries, then all keys, then all values.
        channels = [
            TensorSlice(first + part.start, part.length, 2 * keys.full_size + values.full_size)
            for first, part in ((0, keys), (keys.full_size, keys), (2 * keys.full_size, values))
        ]
        inputs = weights.for_role("recurrent_input")
        qkv = inputs.column_parallel(*((f"{name}.in_proj_qkv", part) for part in channels))
        z = f"{name}.in_proj_z", values
        b, a = (f"{name}.in_proj_b", heads), (f"{name}.in_proj_a", heads)
        is_stored_quantized = any(weights.is_stored_quantized(module) for module, _ in (z, b, a))
        if is_stored_quantized or is_quantized(weights.weight_format):
            zba = [inputs.column_parallel(z), weights.unquantized().column_parallel(b, a)]
        else:
            zba = [inputs.column_parallel(z, b, a)]
        output = weights.for_role("recurrent_output").row_parallel(f"{name}.out_proj", values)
        taps = weights.float32(f"{name}.conv1d.weight", *channels).flatten(1).T.contiguous()
        if len(taps) != config.linear_conv_kernel_dim:
            raise ValueError(
                f"{name}.conv1d.weight has {len(taps)} taps, but linear_conv_kernel_dim is "
                f"{config.linear_conv_kernel_dim}"
            )
        rule = DeltaRule(
            num_key_heads=config.linear_num_key_heads // shard.tp_size,
            decay_rates=ops.place(weights.float32(f"{name}.A_log", heads).exp()),
            dt_bias=ops.place(weights.float32(f"{name}.dt_bias", heads)),
            norm=read_norm(weights, f"{name}.norm", value_dim, config.norm_eps, offset=0),
        )
        return cls(ops, shard, norm, qkv, tuple(zba), output, ops.place(taps), rule)

    def __call__(
        self, x: Tensor, history: Tensor, state: Tensor, batch: Batch, residual: Tensor | None
    ) -> Tensor:
        """Computes residual + deltanet(norm(x)), and advances each sequence's history and state."""
        ops, states = self.ops, batch.states
        assert states is not None
        qkv = ops.linear(x, self.qkv, self.norm)
        parts = [ops.linear(x, layer, self.norm) for layer in self.zba]
        zba = ops.concat(*parts) if len(parts) > 1 else parts[0]
        qkv = ops.causal_conv(qkv, self.conv_taps, history, states)
        heads = ops.delta_rule(qkv, zba, self.rule, state, states)
        return ops.row_parallel(partial(ops.linear, heads, self.output), self.shard, residual)


@dataclass(frozen=True)
class RoutedAndSharedExperts(Block):
    """A mixture of experts, and one expert that every token goes through, under a sigmoid gate."""

    routed: Experts
    shared: Mlp
    shared_gate: Linear

    @classmethod
    def read(cls, weights: WeightReader, name: str, norm: Norm, config: Qwen35MoeConfig) -> Self:
        routed = MixtureOfExperts.read(
            weights,
            name,
            norm,
            num_experts=config.num_experts,
            top_k=config.experts_per_token,
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
        )
        shared = GatedMlp.read(weights, f"{name}.shared_expert", norm, config.intermediate_size)
        gate = weights.unquantized().replicated(f"{name}.shared_expert_gate", 1)
        return cls(weights.backend, weights.shard, routed.experts, shared.mlp, gate)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Computes residual + experts(norm(x)), with one all-reduce for both kinds of expert."""
        return self.ops.row_parallel(partial(self._this_ranks_part, x), self.shard, residual)

    def _this_ranks_part(self, x: Tensor, residual: Tensor | None) -> Tensor:
        ops = self.ops
        routed, shared = ops.experts(x, self.routed, residual), ops.mlp(x, self.shared)
        gate = ops.linear(x, self.shared_gate, self.shared.norm)
        return ops.gate(shared, gate, "sigmoid", residual=routed)
