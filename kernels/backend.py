"""The interface between models and devices: fused ops, weight packing, transfers and `compile`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vlm_server.kernels.batches import PagedBatch, SamplingTensors, StateBatch
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.layers import (
    DeltaRule,
    Experts,
    GateActivation,
    Linear,
    Lora,
    LowRank,
    Mlp,
    Norm,
    Rotary,
    Weights,
)
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import WeightFormat

# A function that copies rows: (first destination row, source tensor, first source row, count).
RowCopier = Callable[[int, Tensor, int, int], None]
MAX_TOP_LOGPROBS = 20
NO_TOKEN = -1  # the sampler's result for a row whose best logit is NaN or infinite


class Backend(ABC):
    """The ops of one kind of device.

    Activations are [rows, width], with padding rows last. Indices are int32. An op that takes a
    `residual` adds it to its result.
    """

    name: str
    dtype: torch.dtype  # the data type of weights that are not quantized
    activation_dtype: torch.dtype
    pads_context: bool  # whether unused page-table entries cost as much attention time as used ones
    skips_padding_rows = False  # whether padding rows add nothing to a graph's running time
    max_prefill_seqs: int | None = None  # the most sequences in a prefill graph, if it has a limit
    # A GPU runs eager ops without compiling them. Its graphs share memory, so they are compiled
    # largest first, and the smaller ones use what that took.
    is_gpu = False
    has_thread_pool = False  # whether the ops run on their own threads, and not on torch's
    device = torch.device("cpu")

    def place(self, host: Tensor) -> Tensor:
        """Returns a copy of `host` on the device. On the CPU it returns `host` itself."""
        return host

    def upload(self, placed: Tensor, host: Tensor) -> None:  # noqa: B027
        """Copies `host` into the tensor that `place` made of it. `host` may be reused at once."""

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        """Returns a function that waits for all work launched so far and returns the values."""
        values = [tensor.tolist() for tensor in tensors]
        return lambda: values

    def synchronize(self) -> None:
        """Waits for all the work that has been launched on the device."""
        self.download()()

    def row_copier(self, to: Tensor) -> RowCopier:
        """Returns a function that copies rows of the same width and dtype into `to`."""

        def copy(at: int, rows: Tensor, first: int, count: int) -> None:
            to[at : at + count].copy_(rows[first : first + count])

        return copy

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self.place(lazy_zeros(*shape, dtype=dtype))

    @abstractmethod
    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        """Compiles `function` for the examples' shapes. The examples may be meta tensors."""

    @abstractmethod
    def pack_linear(
        self,
        weights: Weights,
        gated: bool = False,
        weight_format: WeightFormat = "bf16",
    ) -> Linear:
        """Converts a checkpoint's [outputs, inputs] matrix into this back end's layout.

        `QuantizedWeights` keep their values and their width, whatever `weight_format` says.
        """

    @abstractmethod
    def pack_lora(self, updates: Sequence[LowRank], gated: bool, row_adapters: Tensor) -> Lora:
        """Packs each adapter's update of one layer, for `Linear.lora`.

        `linear`, `qkv` and `mlp` then add a row's update to the product, before any output clamp.
        """

    def pack_table(self, weights: Weights, gated: bool, weight_format: WeightFormat) -> Linear:
        """Packs a matrix whose rows `embed` or `experts` will look up."""
        return self.pack_linear(weights, gated, weight_format)

    def pack_experts(
        self, up: Weights, down: Weights, weight_format: WeightFormat
    ) -> tuple[Linear, Linear]:
        """Packs `Experts.up` and `Experts.down`."""
        return self.pack_table(up, True, weight_format), self.pack_table(down, False, weight_format)

    @abstractmethod
    def new_kv_cache(
        self, pages: int, heads: int, page_size: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        """Allocates one layer's KV cache, as [at least pages, 2, heads, page_size, head_dim].

        Only the shape is fixed. The order of the values in memory is the back end's choice, and
        Trainium's cache is a record of two tensors. So only the back end's own ops may use it.
        """

    def new_state_cache(self, *shape: int) -> Tensor:
        """Allocates one recurrent layer's states, as float32 zeros with a row for each slot."""
        return self.zeros(*shape, dtype=torch.float32)

    @abstractmethod
    def embed(
        self,
        table: Linear,
        ids: Tensor,
        coefficients: Tensor,
        residual: Tensor | None,
        scale: float = 1.0,
    ) -> Tensor:
        """Returns weighted sums of table rows, times `scale`.

        `ids` and `coefficients` are [rows, terms].
        """

    @abstractmethod
    def linear(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Applies `norm`, if there is one, and then `layer`."""

    def qkv(self, x: Tensor, layer: Linear, norm: Norm) -> Tensor:
        """Applies the norm and the QKV projection, for which a device may have a fused kernel."""
        return self.linear(x, layer, norm)

    @abstractmethod
    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def experts(self, x: Tensor, layer: Experts, residual: Tensor | None = None) -> Tensor:
        """Sums the top experts' outputs, weighted by the softmax of their router scores."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def normalize(
        self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        """Returns (residual + norm(x)) * scale."""

    @abstractmethod
    def gate(
        self, x: Tensor, gate: Tensor, activation: GateActivation, residual: Tensor | None = None
    ) -> Tensor:
        """Returns residual + x * activation(gate). `gate` is as wide as `x`, or one column."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Returns cap * tanh(x / cap)."""

    @abstractmethod
    def clamp(self, x: Tensor, bounds: Tensor) -> Tensor:
        """Limits `x` to `bounds`, which is [2] float32: the lowest and the highest value."""

    @abstractmethod
    def average_pool(self, x: Tensor, size: int, scale: Tensor, shift: Tensor) -> Tensor:
        """Returns mean * scale + shift for each `size` consecutive rows, computed in float32.

        `scale` and `shift` are [width] float32.
        """

    @abstractmethod
    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        """Returns a copy of some of `x`'s columns."""

    @abstractmethod
    def concat(self, *parts: Tensor) -> Tensor:
        """Joins the parts' columns."""

    @abstractmethod
    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, states: StateBatch) -> Tensor:
        """Convolves each channel along its sequence's tokens, and applies SiLU.

        `taps` is [taps, channels] float32, the current token's last. `history` is
        [slots, taps - 1, channels] float32: the inputs before a sequence's first row.
        """

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch
    ) -> Tensor:
        """Runs the gated delta rule, and returns each head's norm(output) * SiLU(z).

        `qkv` has all queries, then all keys, then all values. `zba` has z, as wide as the values,
        and then b and a, each with a column for each value head. `state` is
        [slots, value heads, key_dim, value_dim] float32, with a head's values in any order that
        the back end chooses.
        """

    @abstractmethod
    def rotations(self, positions: Tensor, rotary: Rotary) -> Tensor:
        """Turns [rows, axes] positions into [rows, rotary_dim] float32: cosines, then sines."""

    @abstractmethod
    def rotate(self, x: Tensor, norm: Norm, rotations: Tensor) -> Tensor:
        """Applies a norm and RoPE to each head. The norm is as wide as a head."""

    @abstractmethod
    def rotate_and_cache(
        self,
        qkv: Tensor,
        head_norms: tuple[Norm, ...] | None,
        rotations: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Applies QK-norm and RoPE, stores keys and values at `slots`, and returns the queries.

        `head_norms` are the queries', the keys' and optionally the values'. RoPE turns only a
        head's first `rotary_dim` channels.
        """

    @abstractmethod
    def paged_attention(
        self, queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float
    ) -> Tensor:
        """Attends from each row to the cached keys within its bounds. `scale` multiplies scores."""

    @abstractmethod
    def packed_attention(
        self,
        qkv: Tensor,
        heads: int,
        rotations: Tensor | None,
        bounds: Tensor,
        weight_format: WeightFormat = "bf16",
        head_norms: tuple[Norm, Norm, Norm] | None = None,
    ) -> Tensor:
        """Computes bidirectional attention within segments of rows, such as images or windows.

        `bounds` is [rows, 2]: the first row of each row's segment, and one past its last. With
        `w8a8`, queries and keys may be quantized to int8. `head_norms` are applied to each query,
        key and value, before RoPE. Scores are divided by the square root of the head size.
        """

    @abstractmethod
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        """Returns token ids and their raw logprobs, each [rows, 1 + MAX_TOP_LOGPROBS].

        Column 0 is the sampled token. The others are the most likely tokens, best first.
        """

    @abstractmethod
    def all_reduce(self, x: Tensor, shard: Shard) -> Tensor:
        """Returns the sum of `x` over the ranks."""

    @abstractmethod
    def all_gather(self, x: Tensor, shard: Shard, width: int) -> Tensor:
        """Concatenates the ranks' columns, and keeps the first `width`."""

    def gather_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """Returns `x[indices]`.

        `indices` must have one entry for each row of `x`. Only padding rows may index padding rows.
        """
        return x.index_select(0, indices)

    def tap(self, name: str, x: Tensor) -> Tensor:
        """Marks a value that `verify` compares with transformers. Serving ignores it."""
        return x

    def row_parallel(
        self, op: Callable[..., Tensor], shard: Shard, residual: Tensor | None
    ) -> Tensor:
        """Runs an op whose inputs are split between the ranks, and all-reduces its result."""
        if shard.tp_size == 1:
            return op(residual=residual)
        total = self.all_reduce(op(residual=None), shard)
        return total if residual is None else self.add(total, residual)

    def gather_columns(self, x: Tensor, shard: Shard, width: int) -> Tensor:
        """All-gathers the result of a column-parallel op, if there are several ranks."""
        return x if shard.tp_size == 1 else self.all_gather(x, shard, width)
