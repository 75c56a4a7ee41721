"""Records each op as a call of a C++ kernel, with fields in the order of its struct in native/."""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, get_args

import torch
from torch import Tensor

from vlm_server.kernels.backend import MAX_TOP_LOGPROBS, Backend, RowCopier
from vlm_server.kernels.batches import PagedBatch, SamplingTensors
from vlm_server.kernels.cpu.arena import Arena
from vlm_server.kernels.cpu.library import Library
from vlm_server.kernels.cpu.packing import AmxPacker, PackedFormat, Packer
from vlm_server.kernels.cpu.recording import address_of, new_output, record
from vlm_server.kernels.cpu.replay import NativeGraph, OpTimings
from vlm_server.kernels.cpu.tuning import Tuning
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.layers import Activation, Experts, FloatWeights, Linear, Mlp, Norm, Rotary
from vlm_server.kernels.memory import HUGE_PAGE, huge_page_buffer
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import WeightFormat

MAX_HEAD_DIM = 256  # as in native/kv_layout.h
PAGE_GROUP = 16  # as in native/paged_attention.h
# Each layer's KV cache starts this much further into a huge page than the previous layer's.
# Faulting in a huge page takes milliseconds, and this keeps the layers from all faulting at the
# same token.
CACHE_STAGGER = 316 * 4096  # 0.618 (golden ratio) of a huge page spreads the offsets evenly


class CpuBackend(Backend):
    dtype = torch.bfloat16
    activation_dtype = torch.float32
    pads_context = False
    has_thread_pool = True
    skips_padding_rows = True

    def __init__(self, variant: str, threads: int, tuning: Tuning | None = None) -> None:
        """Loads the kernels. Tests and measurements pass `tuning` to override `choose_tuning`."""
        self.name = f"the {variant} kernels"
        self._library = library = Library(variant, threads, tuning)
        packer = AmxPacker if variant == "amx" else Packer
        self._packer = packer(library)
        self._arena = Arena()
        self._staggers = itertools.count(0, CACHE_STAGGER)

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        return NativeGraph(function, examples, self._library, self._arena)

    @contextlib.contextmanager
    def timing(self) -> Iterator[list[OpTimings]]:
        """Yields a list that collects the timings of all ops replayed inside the block."""
        self._library.timings = timings = list[OpTimings]()
        try:
            yield timings
        finally:
            self._library.timings = None

    def row_copier(self, to: Tensor) -> RowCopier:
        """Returns a row copier that uses memmove.

        A torch copy is slower here: reading the weights evicts torch's code from the CPU caches.
        """
        capacity, kind, size = len(to), (to.shape[1], to.dtype), to[0].nbytes

        def copy(at: int, rows: Tensor, first: int, count: int) -> None:
            height, width = rows.shape
            if (width, rows.dtype) != kind:
                raise TypeError(f"rows of {width} {rows.dtype} do not go into rows of {kind}")
            if min(at, first, count) < 0 or at + count > capacity or first + count > height:
                raise IndexError(f"{count} rows do not go from row {first} to row {at}")
            ctypes.memmove(to.data_ptr() + at * size, address_of(rows) + first * size, count * size)

        return copy

    def pack_linear(
        self,
        weights: FloatWeights,
        gated: bool = False,
        weight_format: WeightFormat = "bf16",
    ) -> Linear:
        return self._packer.pack(weights.matrix, weights.bias, gated, weight_format)

    def new_kv_cache(
        self, pages: int, heads: int, page_size: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        _require(head_dim <= MAX_HEAD_DIM, f"heads wider than {MAX_HEAD_DIM}")
        self._require_whole_vectors(head_dim, "a decoder's head size")
        self._require_whole_vectors(page_size, "a page size")
        pages += -pages % PAGE_GROUP
        shape, offset = (pages, 2, heads, page_size, head_dim), next(self._staggers) % HUGE_PAGE
        memory = huge_page_buffer(offset + math.prod(shape) * dtype.itemsize)
        return memory[offset:].view(dtype).view(shape)

    def embed(
        self, table: Linear, ids: Tensor, coefficients: Tensor, residual: Tensor | None
    ) -> Tensor:
        out = new_output(ids, table.inputs)
        _check_fit(out, table, None, residual, table.inputs)
        return record("embed", out, ids, coefficients, residual, ids.shape[1], *_layer(table))

    def linear(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        _check_fit(x, layer, norm, residual, layer.outputs)
        fields = x, residual, *self._norm(norm, x), *_layer(layer)
        return record("linear", new_output(x, layer.outputs), *fields, **_costs(layer))

    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor:
        norm, up, down, activation = layer
        _check_fit(x, up, norm, residual, down.outputs)
        out, kind = new_output(x, down.outputs), get_args(Activation).index(activation)
        fields = x, residual, *self._norm(norm, x), *_layer(up), *_layer(down), kind
        return record("mlp", out, *fields, **_costs(up, down))

    def experts(self, x: Tensor, layer: Experts, residual: Tensor | None = None) -> Tensor:
        norm, router, up, down, top_k, renormalize = layer
        width, count = x.shape[1], router.outputs
        _check_fit(x, up, norm, residual, width)
        _require(width % (2 * self._library.lanes) == 0, f"experts in a model of width {width}")
        routing = self.linear(x, router, norm), count, top_k, renormalize
        fields = x, residual, *routing, *self._norm(norm, x), *_layer(up), *_layer(down)
        costs = {name: total * top_k // count for name, total in _costs(up, down).items()}
        return record("experts", new_output(x, width), *fields, **costs)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        _check_shape(y, x.shape)
        return record("add", new_output(x, x.shape[1]), x, y, x.shape[1])

    def gather_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return record("gather_rows", new_output(indices, x.shape[1]), x, indices, x.shape[1])

    def rotations(self, positions: Tensor, rotary: Rotary) -> Tensor:
        half = rotary.frequencies.shape[0]
        out = new_output(positions, 2 * half)
        fields = rotary.frequencies, rotary.axes, float(rotary.scale), half
        return record("rotations", out, positions, positions.shape[1], *fields)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        head_norms: tuple[Norm, Norm] | None,
        rotations: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        kv_heads, _, head_dim = cache.shape[2:]
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        norms = [field for norm in head_norms or (None, None) for field in self._norm(norm, qkv)]
        fields = qkv, rotations, slots, heads, *norms, *_cache(cache)
        return record("rotate_and_cache", new_output(qkv, heads * head_dim), *fields)

    def paged_attention(
        self, queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float
    ) -> Tensor:
        (rows, width), (sequences, table_width) = queries.shape, paged.page_table.shape
        _require(scale > 0, f"an attention scale of {scale}")
        _check_shape(paged.query_starts, (sequences + 1,))
        _check_shape(paged.key_bounds, (rows, 2))
        tables = paged.page_table, paged.query_starts, paged.key_bounds
        sizes = width // cache.shape[-1], sequences, table_width
        fields = queries, *tables, *sizes, float(scale), *_cache(cache)
        return record("paged_attention", new_output(queries, width), *fields)

    def packed_attention(
        self,
        qkv: Tensor,
        heads: int,
        rotations: Tensor | None,
        bounds: Tensor,
        weight_format: WeightFormat = "bf16",
    ) -> Tensor:
        width = qkv.shape[1] // 3
        _require(width // heads <= MAX_HEAD_DIM, f"heads wider than {MAX_HEAD_DIM}")
        int8_scores = weight_format == "w8a8" and self._library.has_w8a8
        fields = qkv, rotations, bounds, heads, width // heads, int8_scores
        cost = width * qkv.shape[0] * (3 if int8_scores else 4) // 2
        return record("packed_attention", new_output(qkv, width), *fields, cost=cost)

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        ids = new_output(logits, 1 + MAX_TOP_LOGPROBS, torch.int32)
        logprobs = new_output(logits, 1 + MAX_TOP_LOGPROBS)
        return record("sample", ids, logprobs, logits, *sampling, logits.shape[1]), logprobs

    def all_reduce(self, x: Tensor, shard: Shard) -> Tensor:
        def all_reduce(out: Tensor, part: Tensor) -> None:
            total = part.to(shard.reduce_dtype or part.dtype, copy=True)
            torch.distributed.all_reduce(total, group=shard.group)
            out.copy_(total)

        return record(all_reduce, new_output(x, x.shape[1]), x)

    def all_gather(self, x: Tensor, shard: Shard, width: int) -> Tensor:
        def all_gather(out: Tensor, part: Tensor) -> None:
            parts = [torch.empty_like(part) for _ in range(shard.tp_size)]
            torch.distributed.all_gather(parts, part, group=shard.group)
            out.copy_(torch.cat(parts, 1)[:, :width])

        return record(all_gather, new_output(x, width), x)

    def _norm(self, norm: Norm | None, x: Tensor) -> tuple[Any, ...]:
        if norm is None:
            return None, None, 0, 0
        if (width := norm.weight.shape[0]) < x.shape[1]:
            self._require_whole_vectors(width, "a norm's width")
        return norm.weight, norm.bias, width, float(norm.eps)

    def _require_whole_vectors(self, size: int, what: str) -> None:
        _require(size % self._library.lanes == 0, f"{what} of {size}")


def _costs(*layers: Linear) -> dict[str, int]:
    """Returns the cost fields of the `Call` that multiplies by these layers."""
    tensors = [each for layer in layers for each in (layer.weight, layer.scales)]
    return {
        "cost": sum(map(_cost, layers)),
        "multiply_adds": sum(layer.inputs * layer.outputs for layer in layers),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors if tensor is not None),
    }


def _cost(layer: Linear) -> int:
    """Estimates the time per row, in multiply-adds. W8A8 is twice as fast, so it counts half."""
    return layer.inputs * layer.outputs // (2 if layer.layout == PackedFormat.W8A8 else 1)


def _layer(layer: Linear) -> tuple[Any, ...]:
    sizes, plane_bytes = (layer.inputs, layer.outputs), layer.weight.shape[-1]
    scales = layer.scales, layer.input_scales
    return layer.weight, layer.bias, *sizes, *scales, layer.layout, plane_bytes


def _cache(cache: Tensor) -> tuple[Any, ...]:
    return cache, cache.shape[0], *cache.shape[2:], cache.dtype == torch.float8_e4m3fn


def _require(condition: bool, unsupported: str) -> None:
    if not condition:
        raise ValueError(f"the CPU kernels do not take {unsupported}; use --cpu-kernels reference")


def _check_fit(
    x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None, outputs: int
) -> None:
    """Checks the shapes, which the kernels do not. A checkpoint may disagree with its config."""
    rows, width = x.shape
    _check_shape(x, (rows, layer.inputs))
    if norm is not None and width % norm.weight.shape[0]:
        raise ValueError(f"a norm of width {norm.weight.shape[0]} meets rows of width {width}")
    if residual is not None:
        _check_shape(residual, (rows, outputs))


def _check_shape(x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"the layers do not fit together: {x.shape} meets {shape}")
