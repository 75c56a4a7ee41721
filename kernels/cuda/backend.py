"""The CUDA back end. An op that has no Triton kernel here uses the reference op."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.batches import PagedBatch, SamplingTensors
from vlm_server.kernels.cuda import layers, rotary
from vlm_server.kernels.cuda.gpu import Gpu
from vlm_server.kernels.cuda.graph import CapturedGraph
from vlm_server.kernels.cuda.packed_attention import packed_attention
from vlm_server.kernels.cuda.paged_attention import paged_attention
from vlm_server.kernels.cuda.sampling import sample
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.layers import Linear, Mlp, Norm
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.reference.functions import apply_head_norms
from vlm_server.kernels.specs import WeightFormat


class CudaBackend(ReferenceBackend):
    name = "CUDA"
    pads_context = False

    def __init__(self, dtype: torch.dtype, gpu: Gpu, on_graph: Callable[[], object]) -> None:
        super().__init__(dtype)
        self.device, self._gpu, self._on_graph = gpu.device, gpu, on_graph

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        graph = CapturedGraph(function, examples, self._gpu)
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

    def linear(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if layer.clamps is not None or layer.bits:
            return super().linear(x, layer, norm, residual)
        if _fits_matvec(x, norm):
            return layers.matvec(x, layer, norm, residual)
        if norm is not None:
            x = layers.normalise(x, norm)
        if residual is not None and layer.bias is None:
            return torch.addmm(residual, x, layer.weight.T)
        out = F.linear(x, layer.weight, layer.bias)
        return out if residual is None else out.add_(residual)

    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor:
        if layer.gate is not None or layer.up.clamps is not None or layer.up.bits:
            return super().mlp(x, layer, residual)
        if layer.activation.startswith("gated") and _fits_matvec(x, layer.norm):
            x = layers.matvec(x, layer.up, layer.norm, None, layer.activation)
        else:
            x = layers.activate(self.linear(x, layer.up, layer.norm), layer.activation)
        return self.linear(x, layer.down, residual=residual)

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


def _fits_matvec(x: Tensor, norm: Norm | None) -> bool:
    """Says whether `matvec` applies: `x` is one row, and any norm is a full-width RMSNorm."""
    return len(x) == 1 and (norm is None or (norm.bias is None and len(norm.weight) == x.shape[1]))
