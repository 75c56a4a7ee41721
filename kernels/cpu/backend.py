"""Records each op as a call of a C++ kernel, with fields in the order of its struct in native/."""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from vlm_server.kernels.backend import MAX_TOP_LOGPROBS, RowCopier
from vlm_server.kernels.batches import PagedBatch, SamplingTensors, StateBatch
from vlm_server.kernels.cpu import recurrent
from vlm_server.kernels.cpu.arena import Arena
from vlm_server.kernels.cpu.balance import TaskRecorder
from vlm_server.kernels.cpu.fields import (
    MAX_HEAD_DIM,
    MAX_PACKED_HEAD_DIM,
    cache_fields,
    check_fit,
    check_floats,
    check_rotations,
    check_shape,
    costs,
    head_norm_fields,
    layer_fields,
    lora_fields,
    norm_fields,
    require,
)
from vlm_server.kernels.cpu.grouped_packing import GroupedPacker
from vlm_server.kernels.cpu.layout import Slabs
from vlm_server.kernels.cpu.library import Library
from vlm_server.kernels.cpu.lora_packing import pack_lora
from vlm_server.kernels.cpu.packing import AmxPacker, Packer, fits_w8a16
from vlm_server.kernels.cpu.recording import address_of, new_output, record
from vlm_server.kernels.cpu.replay import NativeGraph, OpTimings
from vlm_server.kernels.cpu.row_ops import RowOps
from vlm_server.kernels.cpu.tuning import Tuning
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.layers import (
    Activation,
    DeltaRule,
    Experts,
    Linear,
    Lora,
    LowRank,
    Mlp,
    Norm,
    QuantizedWeights,
    Weights,
)
from vlm_server.kernels.memory import HUGE_PAGE, huge_page_buffer, lazy_zeros
from vlm_server.kernels.quantization import to_int4, to_uint8
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import WeightFormat

PAGE_GROUP = 16  # as in native/kv_cache.h
# Each layer's KV cache starts this much further into a huge page than the previous layer's.
# Faulting in a huge page takes milliseconds, and this keeps the layers from all faulting at the
# same token.
CACHE_STAGGER = 316 * 4096  # 0.618 (golden ratio) of a huge page spreads the offsets evenly


class CpuBackend(RowOps):
    dtype = torch.bfloat16
    activation_dtype = torch.float32
    pads_context = False
    has_thread_pool = True
    skips_padding_rows = True

    def __init__(self, variant: str, threads: int, tuning: Tuning | None = None) -> None:
        """Loads the kernels. Tests and measurements pass `tuning` to override `choose_tuning`."""
        self.name = f"the {variant} kernels"
        self._library = library = Library(variant, threads, tuning)
        packer, slabs = AmxPacker if variant == "amx" else Packer, Slabs()
        self._packer, self._grouped_packer = packer(library, slabs), GroupedPacker(library, slabs)
        self._slabs, self._arena = slabs, Arena()
        self._staggers = itertools.count(0, CACHE_STAGGER)

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        return NativeGraph(function, examples, self._library, self._arena)

    @contextlib.contextmanager
    def timing(self, task_recorder: TaskRecorder | None = None) -> Iterator[list[OpTimings]]:
        """Yields a list that collects the timings of all ops replayed inside the block.

        With a task recorder, the ops run on the calling thread alone.
        """
        self._library.task_recorder = task_recorder
        self._library.timings = timings = list[OpTimings]()
        try:
            yield timings
        finally:
            self._library.timings = self._library.task_recorder = None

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
        weights: Weights,
        gated: bool = False,
        weight_format: WeightFormat = "bf16",
    ) -> Linear:
        # Without VNNI, products of whole bytes could saturate, so W8A16 takes their place.
        prefers_w8a16 = self._library.grouped_a8_bits == 4
        if isinstance(weights, QuantizedWeights):
            if prefers_w8a16 and fits_w8a16(weights):
                return self._packer.pack_int8(weights, gated)
            return self._grouped_packer.pack(weights, gated)
        if weight_format == "w4a8":
            return self._grouped_packer.pack(to_int4(weights), gated)
        if weight_format == "w8a8_grouped":
            if not prefers_w8a16:
                return self._grouped_packer.pack(to_uint8(weights), gated)
            weight_format = "w8a16"
        return self._packer.pack(weights.matrix, weights.bias, gated, weight_format)

    def pack_lora(self, updates: Sequence[LowRank], gated: bool, row_adapters: Tensor) -> Lora:
        return pack_lora(updates, gated, row_adapters, self._library.lanes, self._slabs)

    def new_kv_cache(
        self, pages: int, heads: int, page_size: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        require(head_dim <= MAX_HEAD_DIM, f"heads wider than {MAX_HEAD_DIM}")
        self._require_whole_vectors(head_dim, "a decoder's head size")
        self._require_whole_vectors(page_size, "a page size")
        pages += -pages % PAGE_GROUP
        shape, offset = (pages, 2, heads, page_size, head_dim), next(self._staggers) % HUGE_PAGE
        memory = huge_page_buffer(offset + math.prod(shape) * dtype.itemsize)
        return memory[offset:].view(dtype).view(shape)

    def new_state_cache(self, *shape: int) -> Tensor:
        return lazy_zeros(*shape, dtype=torch.float32, huge_pages=True)

    def embed(
        self,
        table: Linear,
        ids: Tensor,
        coefficients: Tensor,
        residual: Tensor | None,
        scale: float = 1.0,
    ) -> Tensor:
        require(not table.bits, "a quantized checkpoint's embedding table")
        out = new_output(ids, table.inputs)
        check_fit(out, table, None, residual, table.inputs)
        fields = ids, coefficients, residual, ids.shape[1], float(scale), *layer_fields(table)
        return record("embed", out, *fields)

    def linear(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        check_fit(x, layer, norm, residual, layer.outputs)
        fields = x, residual, *self._input_norm(norm, x), *layer_fields(layer)
        lora = lora_fields(layer, x.shape[0])
        return record("linear", new_output(x, layer.outputs), *fields, *lora, **costs(layer))

    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor:
        norm, up, down, activation, gate = layer
        check_fit(x, up, norm, residual, down.outputs)
        out, kind = new_output(x, down.outputs), get_args(Activation).index(activation)
        fields = x, residual, *self._input_norm(norm, x), *layer_fields(up), *layer_fields(down)
        loras = (field for each in (up, down, gate) for field in lora_fields(each, x.shape[0]))
        fields = *fields, kind, *loras
        if gate is None:  # fields that are not passed are zero, so the op sees no gate
            return record("mlp", out, *fields, **costs(up, down))
        require((gate.inputs, gate.outputs) == (up.inputs, up.outputs), "a gate of another shape")
        return record("mlp", out, *fields, *layer_fields(gate), **costs(gate, up, down))

    def experts(self, x: Tensor, layer: Experts, residual: Tensor | None = None) -> Tensor:
        norm, router, up, down, top_k, renormalize, activation, router_norm, scales = layer
        width, count = x.shape[1], router.outputs
        check_fit(x, up, norm, residual, width)
        check_floats(scales, (count,))
        require(width % (2 * self._library.lanes) == 0, f"experts in a model of width {width}")
        routing = self.linear(x, router, router_norm or norm), count, top_k, renormalize, scales
        mlp = *self._input_norm(norm, x), *layer_fields(up), *layer_fields(down)
        fields = x, residual, *routing, *mlp, get_args(Activation).index(activation)
        chosen = {name: total * top_k // count for name, total in costs(up, down).items()}
        return record("experts", new_output(x, width), *fields, **chosen)

    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, states: StateBatch) -> Tensor:
        return recurrent.causal_conv(x, taps, history, states, self._library.lanes)

    def delta_rule(
        self, qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch
    ) -> Tensor:
        return recurrent.delta_rule(qkv, zba, layer, state, states, self._library.lanes)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        head_norms: tuple[Norm, ...] | None,
        rotations: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        kv_heads, _, head_dim = cache.shape[2:]
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        check_rotations(rotations, qkv.shape[0], head_dim)
        norms = head_norm_fields(head_norms, head_dim)
        fields = qkv, rotations, slots, heads, rotations.shape[1], *norms, *cache_fields(cache)
        return record("rotate_and_cache", new_output(qkv, heads * head_dim), *fields)

    def paged_attention(
        self, queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float
    ) -> Tensor:
        (rows, width), (sequences, table_width) = queries.shape, paged.page_table.shape
        require(scale > 0, f"an attention scale of {scale}")
        check_shape(paged.query_starts, (sequences + 1,))
        check_shape(paged.key_bounds, (rows, 2))
        tables = paged.page_table, paged.query_starts, paged.key_bounds
        sizes = width // cache.shape[-1], sequences, table_width
        fields = queries, *tables, *sizes, float(scale), *cache_fields(cache)
        return record("paged_attention", new_output(queries, width), *fields)

    def packed_attention(
        self,
        qkv: Tensor,
        heads: int,
        rotations: Tensor | None,
        bounds: Tensor,
        weight_format: WeightFormat = "bf16",
        head_norms: tuple[Norm, Norm, Norm] | None = None,
    ) -> Tensor:
        width = qkv.shape[1] // 3
        head_dim = width // heads
        require(head_dim <= MAX_PACKED_HEAD_DIM, f"vision heads wider than {MAX_PACKED_HEAD_DIM}")
        int8_scores = weight_format == "w8a8" and self._library.has_int8_scores
        norms = head_norm_fields(head_norms, head_dim)
        fields = qkv, rotations, bounds, heads, head_dim, int8_scores, *norms
        cost = width * qkv.shape[0] * (3 if int8_scores else 4) // 2
        return record("packed_attention", new_output(qkv, width), *fields, cost=cost)

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        ids = new_output(logits, 1 + MAX_TOP_LOGPROBS, torch.int32)
        logprobs = new_output(logits, 1 + MAX_TOP_LOGPROBS)
        return record("sample", ids, logprobs, logits, *sampling[:3], logits.shape[1]), logprobs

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

    def _input_norm(self, norm: Norm | None, x: Tensor) -> tuple[Any, ...]:
        """Returns the fields of a norm that a product applies while it packs whole vectors."""
        if norm is not None and (width := norm.weight.shape[0]) < x.shape[1]:
            self._require_whole_vectors(width, "a norm's width")
        return norm_fields(norm)

    def _require_whole_vectors(self, size: int, what: str) -> None:
        require(size % self._library.lanes == 0, f"{what} of {size}")
