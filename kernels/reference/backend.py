"""The ops in plain PyTorch. torch.compile can trace each with static shapes and no graph break."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.batches import PagedBatch, SamplingTensors, StateBatch
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.layers import (
    DeltaRule,
    Experts,
    FloatWeights,
    GateActivation,
    Linear,
    Lora,
    LowRank,
    Mlp,
    Norm,
    Rotary,
    Weights,
)
from vlm_server.kernels.quantization import to_int4, to_int8
from vlm_server.kernels.reference import attention, lora, quantized, recurrent
from vlm_server.kernels.reference.functions import (
    activate,
    add_residual,
    apply_head_norms,
    apply_norm,
    apply_rope,
)
from vlm_server.kernels.reference.sampling import sample
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import WeightFormat


class EagerGraph(Graph):
    """A graph that checks its input shapes and then calls the function eagerly."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...]) -> None:
        super().__init__(examples)
        self._function = function

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        return self._function(*inputs)


class ReferenceBackend(Backend):
    name = "the reference ops"
    pads_context = True
    has_fp8 = True  # whether the device has the type float8_e4m3fn

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = self.activation_dtype = dtype

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        return EagerGraph(function, examples)

    def pack_linear(
        self,
        weights: Weights,
        gated: bool = False,
        weight_format: WeightFormat = "bf16",
    ) -> Linear:
        if isinstance(weights, FloatWeights) and weight_format == "w4a8":
            weights = to_int4(weights)
        bias = None if weights.bias is None else self.place(weights.bias.to(self.dtype))
        if not isinstance(weights, FloatWeights):
            return quantized.pack(weights, self.place, self.has_fp8)._replace(bias=bias)
        weight = weights.matrix
        outputs, inputs = weight.shape
        if weight_format in ("w8a16", "w8a8_grouped"):
            integers, scales = to_int8(weight)
            return Linear(integers, bias, inputs, outputs, scales)
        return Linear(self.place(weight.to(self.dtype, copy=True)), bias, inputs, outputs)

    def pack_lora(self, updates: Sequence[LowRank], gated: bool, row_adapters: Tensor) -> Lora:
        return lora.pack(updates, row_adapters, self.dtype, self.place)

    def new_kv_cache(
        self, pages: int, heads: int, page_size: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        return self.zeros(pages, 2, heads, page_size, head_dim, dtype=dtype)

    def embed(
        self,
        table: Linear,
        ids: Tensor,
        coefficients: Tensor,
        residual: Tensor | None,
        scale: float = 1.0,
    ) -> Tensor:
        mixed = (self._dequantized_rows(table, ids) * coefficients[..., None]).sum(1)
        return add_residual((mixed if scale == 1 else mixed * scale).to(self.dtype), residual)

    def linear(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm is not None:
            x = apply_norm(x, norm)
        if (clamps := layer.clamps) is None:
            return add_residual(self._adapted_product(x, layer), residual)
        lowest_in, highest_in, lowest_out, highest_out = clamps.to(x.dtype)
        x = self._adapted_product(x.clamp(lowest_in, highest_in), layer)
        return add_residual(x.clamp(lowest_out, highest_out), residual)

    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor:
        hidden = self.linear(x, layer.up, layer.norm)
        if layer.gate is not None:
            hidden = activate(self.linear(x, layer.gate, layer.norm), layer.activation) * hidden
        elif layer.activation.startswith("gated"):
            gate, value = hidden.chunk(2, -1)
            hidden = activate(gate, layer.activation) * value
        else:
            hidden = activate(hidden, layer.activation)
        return self.linear(hidden, layer.down, residual=residual)

    def experts(self, x: Tensor, layer: Experts, residual: Tensor | None = None) -> Tensor:
        num_experts, intermediate = layer.router.outputs, layer.down.inputs
        x, router_weights, expert_ids = self._route(x, layer)
        router_weights = router_weights.to(x.dtype)[..., None]
        if expert_ids.numel() < num_experts:  # few rows: gather the chosen experts' weights
            gate, value = (
                self._expert_weights(layer.up, expert_ids + half, intermediate)
                for half in (0, num_experts)
            )
            gate, value = (torch.einsum("rw,reiw->rei", x, half) for half in (gate, value))
            hidden = (activate(gate, layer.activation) * value * router_weights)[..., None]
            down = self._expert_weights(layer.down, expert_ids, x.shape[1])
            partials = (down @ hidden)[..., 0].transpose(0, 1)
        else:  # many rows: run all experts, so that no shape depends on the routing
            all_ids = torch.arange(num_experts, dtype=torch.int32, device=x.device)
            router_weights = (router_weights * (expert_ids[..., None] == all_ids)).sum(1)[..., None]
            up = self._product(x, layer.up).unflatten(1, (2, num_experts, intermediate))
            gate, value = up.unbind(1)
            down = self._dequantized_rows(layer.down, slice(None)).unflatten(0, (num_experts, -1))
            hidden = activate(gate, layer.activation) * value * router_weights
            partials = hidden.transpose(0, 1) @ down.mT
        return add_residual(partials.sum(0), residual)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def normalize(
        self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return add_residual(apply_norm(x, norm), residual) * scale

    def gate(
        self, x: Tensor, gate: Tensor, activation: GateActivation, residual: Tensor | None = None
    ) -> Tensor:
        return add_residual(x * activate(gate, activation), residual)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x.float() / cap) * cap

    def clamp(self, x: Tensor, bounds: Tensor) -> Tensor:
        lowest, highest = bounds.to(x.dtype)
        return x.clamp(lowest, highest)

    def average_pool(self, x: Tensor, size: int, scale: Tensor, shift: Tensor) -> Tensor:
        return (torch.unflatten(x.float(), 0, (-1, size)).mean(1) * scale + shift).to(x.dtype)

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return x[:, start : start + width].contiguous()

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, states: StateBatch) -> Tensor:
        return recurrent.causal_conv(x, taps, history, states)

    def delta_rule(
        self, qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch
    ) -> Tensor:
        return recurrent.delta_rule(qkv, zba, layer, state, states)

    def rotate(self, x: Tensor, norm: Norm, rotations: Tensor) -> Tensor:
        heads = apply_norm(x, norm).unflatten(1, (-1, len(norm.weight)))
        return apply_rope(heads, rotations).flatten(1)

    def rotations(self, positions: Tensor, rotary: Rotary) -> Tensor:
        angles = positions.index_select(1, rotary.axes).float() * rotary.frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * rotary.scale

    def rotate_and_cache(
        self,
        qkv: Tensor,
        head_norms: tuple[Norm, ...] | None,
        rotations: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        _, _, kv_heads, _, head_dim = cache.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if head_norms is not None:
            q, k = apply_norm(q, head_norms[0]), apply_norm(k, head_norms[1])
            v = apply_norm(v, head_norms[2]) if len(head_norms) > 2 else v
        keys_and_values = torch.stack([apply_rope(k, rotations), v], 1)
        self._write_cache(cache, slots, attention.sanitize_for_cache(keys_and_values, cache.dtype))
        return apply_rope(q, rotations).flatten(1)

    def paged_attention(
        self, queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float
    ) -> Tensor:
        return attention.paged_attention(queries, cache, paged, scale, attention.attend_pages)

    def packed_attention(
        self,
        qkv: Tensor,
        heads: int,
        rotations: Tensor | None,
        bounds: Tensor,
        weight_format: WeightFormat = "bf16",
        head_norms: tuple[Norm, Norm, Norm] | None = None,
    ) -> Tensor:
        if head_norms is not None:
            qkv = apply_head_norms(qkv, head_norms)
        q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
        if rotations is not None:
            q, k = apply_rope(q, rotations), apply_rope(k, rotations)
        return self._attend_in_segments(
            q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), bounds
        )

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        return sample(logits.float(), sampling)

    def all_reduce(self, x: Tensor, shard: Shard) -> Tensor:
        assert shard.group is not None
        total = collectives.all_reduce(x.to(shard.reduce_dtype or x.dtype), "sum", shard.group)
        return cast(Tensor, collectives.wait_tensor(total)).to(x.dtype)

    def all_gather(self, x: Tensor, shard: Shard, width: int) -> Tensor:
        assert shard.group is not None
        # The op is called directly, because its Python wrapper's name differs between versions.
        gather = torch.ops._c10d_functional.all_gather_into_tensor
        partials = collectives.wait_tensor(gather(x, shard.tp_size, shard.group.group_name))
        return torch.cat(partials.chunk(shard.tp_size), 1)[:, :width].contiguous()

    def _route(self, x: Tensor, layer: Experts) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the experts' input, and each row's float32 weights and int32 experts."""
        normed = apply_norm(x, layer.norm)
        router_input = normed if layer.router_norm is None else apply_norm(x, layer.router_norm)
        scores = self._adapted_product(router_input, layer.router).float()
        best, ids = (scores if layer.renormalize else scores.softmax(-1)).topk(layer.top_k)
        ids = ids.clamp(0, layer.router.outputs - 1).int()  # Neuron's may be out of range
        best = best.softmax(-1) if layer.renormalize else best
        return normed, best if layer.expert_scales is None else best * layer.expert_scales[ids], ids

    def _write_cache(self, cache: Tensor, slots: Tensor, keys_and_values: Tensor) -> None:
        """Stores [rows, 2, heads, head_dim]."""
        page_size = cache.shape[3]
        cache[slots // page_size, :, :, slots % page_size] = keys_and_values.to(cache.dtype)

    def _attend_in_segments(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        return attention.packed_attention(q, k, v, bounds)

    def _adapted_product(self, x: Tensor, layer: Linear) -> Tensor:
        product = self._product(x, layer)
        return product if layer.lora is None else product + lora.update(x, layer.lora)

    def _product(self, x: Tensor, layer: Linear) -> Tensor:
        return F.linear(x, self._dequantized_rows(layer, slice(None)), layer.bias)

    def _expert_weights(self, layer: Linear, index: Tensor, height: int) -> Tensor:
        within = torch.arange(height, dtype=torch.int32, device=index.device)
        return self._dequantized_rows(layer, index[..., None] * height + within)

    def _dequantized_rows(self, layer: Linear, index: Tensor | slice) -> Tensor:
        if layer.bits:
            return quantized.dequantized_rows(layer, index, self.dtype)
        if layer.scales is None:
            return layer.weight[index]
        groups = layer.weight[index] * layer.scales[index][..., None].to(self.dtype)
        return groups.flatten(-2)[..., : layer.inputs]
