"""The CUDA back end. An op that has no Triton kernel here uses the reference op."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.batches import PagedBatch, SamplingTensors, StateBatch
from vlm_server.kernels.cuda import layers, rotary
from vlm_server.kernels.cuda.causal_conv import causal_conv
from vlm_server.kernels.cuda.chunked_delta_rule import chunked_delta_rule
from vlm_server.kernels.cuda.delta_rule import stepwise_delta_rule
from vlm_server.kernels.cuda.experts import experts
from vlm_server.kernels.cuda.gpu import Gpu
from vlm_server.kernels.cuda.graph import CapturedGraph, PaddingRows
from vlm_server.kernels.cuda.matmul import matmul
from vlm_server.kernels.cuda.packed_attention import packed_attention
from vlm_server.kernels.cuda.paged_attention import paged_attention
from vlm_server.kernels.cuda.sampling import sample
from vlm_server.kernels.cuda.weights import (
    MatrixArguments,
    inputs_for,
    is_quantized,
    transforms_inputs,
)
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.layers import DeltaRule, Experts, FloatWeights, Linear, Mlp, Norm, Weights
from vlm_server.kernels.reference import lora
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.reference.functions import add_residual, apply_head_norms
from vlm_server.kernels.specs import WeightFormat

FP8_CAPABILITY = 8, 9  # Ada
MAX_STEPWISE_ROWS = 8  # a graph whose sequences may be longer takes the chunked delta rule


class CudaBackend(ReferenceBackend):
    name = "CUDA"
    pads_context = False
    is_gpu = True

    def __init__(self, dtype: torch.dtype, gpu: Gpu, on_graph: Callable[[], object]) -> None:
        super().__init__(dtype)
        self.device, self._gpu, self._on_graph = gpu.device, gpu, on_graph
        self._padding = PaddingRows(self.device)
        if torch.device(self.device).type == "cuda":
            self.has_fp8 = torch.cuda.get_device_capability(self.device) >= FP8_CAPABILITY

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        graph = CapturedGraph(function, examples, self._gpu, self._padding)
        self._on_graph()
        return graph

    def place(self, host: Tensor) -> Tensor:
        return host.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def upload(self, placed: Tensor, host: Tensor) -> None:
        self._gpu.upload(placed, host)

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        return self._gpu.download(*tensors)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def pack_linear(
        self, weights: Weights, gated: bool = False, weight_format: WeightFormat = "bf16"
    ) -> Linear:
        layer = super().pack_linear(weights, gated, weight_format)
        if layer.scales is not None:  # the reference leaves int8 on the host
            return layer._replace(weight=self.place(layer.weight), scales=self.place(layer.scales))
        if isinstance(weights, FloatWeights) or weights.input_order is None:
            return layer
        return layer._replace(input_order=self.place(weights.input_order))

    def new_kv_cache(
        self, pages: int, heads: int, page_size: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        as_bytes = dtype == torch.float8_e4m3fn and not self.has_fp8
        stored = torch.uint8 if as_bytes else dtype
        return self.zeros(pages, 2, heads, page_size, head_dim, dtype=stored)

    def embed(
        self,
        table: Linear,
        ids: Tensor,
        coefficients: Tensor,
        residual: Tensor | None,
        scale: float = 1.0,
    ) -> Tensor:
        if table.input_order is None:
            return super().embed(table, ids, coefficients, residual, scale)
        as_stored = table._replace(input_order=None, inputs=MatrixArguments.of(table).columns)
        columns = super().embed(as_stored, ids, coefficients, None, scale)
        out = columns.new_zeros(len(ids), table.inputs + 1)  # the last takes the padding columns
        out[:, table.input_order] = columns
        return add_residual(out[:, :-1].contiguous(), residual)

    def linear(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm is not None and not _fuses_norm(x, layer, norm):
            x, norm = layers.normalize(x, norm), None
        if layer.clamps is not None:
            x = self.linear(self.clamp(x, layer.clamps[:2]), layer._replace(clamps=None))
            return add_residual(self.clamp(x, layer.clamps[2:]), residual)
        if layer.lora is not None:
            residual = add_residual(lora.update(x, layer.lora), residual)
        if len(x) == 1:
            return layers.matvec(inputs_for(x, layer), layer, norm, residual)
        if is_quantized(layer):
            return matmul(x, layer, residual)
        if residual is not None and layer.bias is None:
            return torch.addmm(residual, x, layer.weight.T)
        out = F.linear(x, layer.weight, layer.bias)
        return out if residual is None else out.add_(residual)

    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor:
        if layer.gate is not None:
            return super().mlp(x, layer, residual)
        if layer.activation.startswith("gated") and _fuses_norm(x, layer.up, layer.norm):
            x = layers.matvec(x, layer.up, layer.norm, None, layer.activation)
        else:
            x = layers.activate(self.linear(x, layer.up, layer.norm), layer.activation)
        return self.linear(x, layer.down, residual=residual)

    def experts(self, x: Tensor, layer: Experts, residual: Tensor | None = None) -> Tensor:
        normed = layers.normalize(x, layer.norm)
        if layer.router_norm is None:
            scores = self.linear(normed, layer.router)
        else:
            scores = self.linear(x, layer.router, layer.router_norm)
        return experts(normed, scores, layer, residual, self._padding.count)

    def normalize(
        self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return layers.normalize(x, norm, residual, scale)

    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, states: StateBatch) -> Tensor:
        return causal_conv(x, taps, history, states)

    def delta_rule(
        self, qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch
    ) -> Tensor:
        is_short = (states.max_query_len or len(qkv)) <= MAX_STEPWISE_ROWS
        rule = stepwise_delta_rule if is_short else chunked_delta_rule
        return rule(qkv, zba, layer, state, states)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        head_norms: tuple[Norm, ...] | None,
        rotations: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        return rotary.rotate_and_cache(qkv, head_norms, rotations, cache, slots)

    def paged_attention(
        self, queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float
    ) -> Tensor:
        return paged_attention(queries, cache, paged, scale)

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
        q, k, v = qkv.chunk(3, 1)
        if rotations is not None:
            q, k = rotary.rotate(qkv, 2 * heads, rotations).chunk(2, 1)
        return packed_attention(q, k, v, heads, bounds)

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        return sample(logits, sampling)


def _fuses_norm(x: Tensor, layer: Linear, norm: Norm) -> bool:
    """Says whether `matvec` can apply the norm: a full-width RMSNorm of one row, used as it is."""
    is_plain = layer.clamps is None and layer.lora is None and not transforms_inputs(layer)
    return len(x) == 1 and is_plain and norm.bias is None and len(norm.weight) == x.shape[1]
