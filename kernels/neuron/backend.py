"""The reference ops, compiled for Trainium, with NKI kernels wherever their limits allow."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
import torch_neuronx
from torch import Tensor

from vlm_server.kernels import neuron
from vlm_server.kernels.batches import PagedBatch, StateBatch
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.layers import DeltaRule, Experts, FloatWeights, Linear, Mlp, Norm, Weights
from vlm_server.kernels.neuron import attention, experts
from vlm_server.kernels.neuron.graph import NeuronGraph
from vlm_server.kernels.neuron.kv_cache import KvPools
from vlm_server.kernels.neuron.limits import NkiLimits, padded_rows
from vlm_server.kernels.neuron.nki import Nki
from vlm_server.kernels.reference import recurrent
from vlm_server.kernels.reference.attention import paged_attention
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.reference.functions import add_residual
from vlm_server.kernels.specs import WeightFormat

# The NKI kernels take weights as [inputs, outputs]. Tables stay [outputs, inputs] for row look-ups.
INPUTS_FIRST = 1


class NeuronBackend(ReferenceBackend):
    name = "Trainium"
    # The NKI attention kernel takes either cached keys or several sequences, but not both.
    max_prefill_seqs = 1
    has_fp8 = False  # the FP8 of Trainium2 ends at 240, and that of checkpoints at 448

    def __init__(self, limits: NkiLimits, on_graph: Callable[[], object]) -> None:
        super().__init__(getattr(torch, limits.dtype))
        self.device, self._on_graph = torch.device(neuron.DEVICE), on_graph
        self._limits, self._nki = limits, Nki(limits.cores)

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        graph = NeuronGraph(function, examples, self.zeros)
        self._on_graph()
        return graph

    def place(self, host: Tensor) -> Tensor:
        return host.contiguous().to(self.device, copy=True)

    def upload(self, placed: Tensor, host: Tensor) -> None:
        """Queues the copy. torch-neuronx first copies `host` to a buffer of its own."""
        placed.copy_(host, non_blocking=True)

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        arrived = torch_neuronx.current_stream().record_event()

        def values() -> list[Any]:
            arrived.synchronize()
            return [copy.tolist() for copy in copies]

        return values

    def pack_linear(
        self,
        weights: Weights,
        gated: bool = False,
        weight_format: WeightFormat = "bf16",
    ) -> Linear:
        """Transposes the weights to [inputs, outputs], and stores a gate as a separate tensor.

        Slicing the gate out of a joint matrix would copy it at every call.
        """
        if not isinstance(weights, FloatWeights):
            return super().pack_linear(weights)
        weight, bias = weights
        halves = [self.place(half.to(self.dtype).T) for half in weight.chunk(1 + gated)]
        bias = None if bias is None else self.place(bias.to(self.dtype))
        (outputs, inputs), gate = weight.shape, halves[0] if gated else None
        return Linear(halves[-1], bias, inputs, outputs, layout=INPUTS_FIRST, gate=gate)

    def pack_table(self, weights: Weights, gated: bool, weight_format: WeightFormat) -> Linear:
        return super().pack_linear(weights)

    def pack_experts(
        self, up: Weights, down: Weights, weight_format: WeightFormat
    ) -> tuple[Linear, Linear]:
        if (
            not isinstance(up, FloatWeights)
            or not isinstance(down, FloatWeights)
            or self._limits.why_not_experts(up.matrix.shape[1])
        ):
            return super().pack_experts(up, down, weight_format)
        return experts.pack(up.matrix.to(self.dtype), down.matrix.to(self.dtype), self.place)

    def new_kv_cache(
        self, pages: int, heads: int, page_size: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        keys, values = (self.zeros(pages * heads, page_size, head_dim, dtype=dtype) for _ in "kv")
        return cast(Tensor, KvPools(keys, values, heads))

    def qkv(self, x: Tensor, layer: Linear, norm: Norm) -> Tensor:
        sizes = len(x), layer.inputs, layer.outputs
        if not _is_plain(layer) or self._limits.why_not_qkv(*sizes, layer.clamps is not None):
            return self.linear(x, layer, norm)
        return self._nki.qkv(x, layer, norm)

    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor:
        is_merger = not len(layer.norm.weight) == layer.up.inputs == layer.down.outputs
        # A layer has a gate of its own only to give it other clamps.
        has_clamps = any(x is not None for x in (layer.gate, layer.up.clamps, layer.down.clamps))
        sizes = len(x), layer.up.inputs, layer.down.inputs
        if (
            is_merger
            or not (_is_plain(layer.up) and _is_plain(layer.down))
            or self._limits.why_not_mlp(*sizes, has_clamps)
        ):
            return super().mlp(x, layer, residual)
        return add_residual(self._nki.mlp(x, layer), residual)

    def experts(self, x: Tensor, layer: Experts, residual: Tensor | None = None) -> Tensor:
        if layer.up.layout != experts.EXPERTS_FIRST:
            return super().experts(x, layer, residual)
        x, weights, ids = self._route(x, layer)
        return add_residual(experts.mix(self._nki, self._limits, x, layer, weights, ids), residual)

    def delta_rule(
        self, qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch
    ) -> Tensor:
        # All states are saved at once, because a second write to their pool would copy it.
        return recurrent.delta_rule(qkv, zba, layer, state, states, len(states.saves))

    def paged_attention(
        self, queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float
    ) -> Tensor:
        (num_seqs, pages), (_, _, kv_heads, page_size, dim) = paged.page_table.shape, cache.shape
        rows, heads, limits = len(queries), queries.shape[1] // dim, self._limits
        inputs = self._nki, queries, cast(KvPools, cache), paged, scale
        if not limits.why_not_decode_attention(paged.max_query_len or rows, heads // kv_heads, dim):
            return attention.decode(*inputs)
        keys = pages * page_size + rows
        if (
            num_seqs == 1
            and paged.is_causal
            and not limits.why_not_attention(rows, keys, heads, dim)
        ):
            return attention.prefill(*inputs)
        return paged_attention(queries, cache, paged, scale, _attend_pages)

    def _write_cache(self, cache: Tensor, slots: Tensor, keys_and_values: Tensor) -> None:
        cast(KvPools, cache).write(slots, keys_and_values)

    def _attend_in_segments(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        heads, rows, dim = q.shape
        padded = padded_rows(rows)
        if self._limits.why_not_attention(padded, padded, heads, dim):
            return attention.attend(q[None], k[None], v[None], bounds[None], dim**-0.5)
        if padded > rows:  # the added keys are outside every row's bounds
            q, k, v = (F.pad(x, (0, 0, 0, padded - rows)) for x in (q, k, v))
            bounds = torch.cat([bounds, bounds[-1:].expand(padded - rows, -1)])
        return self._nki.bounded_attention(q, k, v, bounds)[:rows]

    def _product(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.layout != INPUTS_FIRST:
            return super()._product(x, layer)
        out = x @ layer.weight
        if layer.gate is not None:
            out = torch.cat([x @ layer.gate, out], 1)
        return out if layer.bias is None else out + layer.bias


def _is_plain(layer: Linear) -> bool:
    """Says whether a layer has neither quantized weights nor adapters, as the kernels need."""
    return not layer.bits and layer.lora is None


def _attend_pages(
    q: Tensor, cache: Tensor, page_table: Tensor, bounds: Tensor, scale: float
) -> Tensor:
    k, v = cast(KvPools, cache).gather(page_table, q.dtype)
    return attention.attend(q.transpose(1, 2), k, v, bounds, scale)
