"""What a model may ask of a device: a few fused ops, a weight layout, and `compile`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.graph import Graph
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import WeightFormat

Activation = Literal["gelu", "gelu_tanh", "gated_silu", "quick_gelu"]
RowCopier = Callable[[int, Tensor, int, int], None]  # to which row, from where, the first, how many
MAX_TOP_LOGPROBS = 20
NO_TOKEN = -1  # drawn from logits that are not numbers


class Norm(NamedTuple):
    """LayerNorm with a bias, RMSNorm without. A wider row is normalised piece by piece."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class FloatWeights(NamedTuple):
    """A layer's weights as the reader of an unquantised checkpoint gives them to a back end."""

    matrix: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Linear(NamedTuple):
    weight: Tensor  # in the back end's layout
    bias: Tensor | None
    inputs: int
    outputs: int
    scales: Tensor | None = None  # where the weights are integers
    layout: int = 0  # which of the back end's
    gate: Tensor | None = None  # where a gated layer's halves are kept apart
    input_scales: Tensor | None = None  # where the weights' columns were divided by them


class Mlp(NamedTuple):
    norm: Norm
    up: Linear  # when gated, the gate's rows and then the value's
    down: Linear
    activation: Activation


class Experts(NamedTuple):
    """Gated MLPs, of which each row goes through the `top_k` that the router scores highest."""

    norm: Norm
    router: Linear
    up: Linear  # every expert's gate rows, and then every expert's value rows
    down: Linear  # every expert's rows
    top_k: int
    renormalize: bool = True  # the softmax is over the chosen experts' scores, not over all


class Rotary(NamedTuple):
    frequencies: Tensor  # [head_dim / 2] float32
    axes: Tensor  # [head_dim / 2] int32: the position axis that each frequency reads
    scale: float = 1.0  # multiplies the cosines and sines: YaRN's attention factor


class PagedBatch(NamedTuple):
    """Where a ragged batch's rows and their keys are, for one cache group. All are int32."""

    slots: Tensor  # [rows]: where each row's key and value are stored
    page_table: Tensor  # [sequences, pages]
    query_starts: Tensor  # [sequences + 1]: each sequence's first row, then the first padding row
    key_bounds: Tensor  # [rows, 2]: each row's first key and one past its last, in its sequence
    starts: Tensor  # [sequences]: tokens already in the cache


class SamplingControls(NamedTuple):
    """One row of `SamplingTensors.controls`. The defaults choose the likeliest token."""

    temperature: float = 0
    top_k: float = 0
    top_p: float = 1
    min_p: float = 0
    noise: float = 0  # uniform in [0, 1)
    repetition_penalty: float = 1
    has_penalties: float = 0  # 0 promises that the row's `bias` and `seen` are all zero
    num_logprobs: float = 0  # the columns of the result that will be read
    forced_token: float = -1  # takes the place of the draw, to score a known text


class SamplingTensors(NamedTuple):
    controls: Tensor  # [rows, len(Controls)] float32
    bias: Tensor  # [rows, vocab] float32, added to the logits; -inf masks a token
    seen: Tensor  # [rows, vocab] uint8: the tokens that the repetition penalty applies to


class Backend(ABC):
    """Activations are [rows, width], with padding rows last. Indices are int32."""

    name: str
    dtype: torch.dtype  # of weights that are not rounded
    activation_dtype: torch.dtype
    pads_context: bool  # whether attention's cost follows the page table's width
    has_thread_pool = False
    device = torch.device("cpu")

    def place(self, host: Tensor) -> Tensor:
        """A tensor that graphs can read. On the CPU it is the same one."""
        return host

    def upload(self, placed: Tensor, host: Tensor) -> None:  # noqa: B027
        """Brings what `place` gave up to date. The host's may be rewritten at once."""

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        """Gives a function that waits for the work launched so far, and gives their values then."""
        values = [tensor.tolist() for tensor in tensors]
        return lambda: values

    def row_copier(self, to: Tensor) -> RowCopier:
        """For rows of the same width and type as its own."""

        def copy(at: int, rows: Tensor, first: int, count: int) -> None:
            to[at : at + count].copy_(rows[first : first + count])

        return copy

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self.place(lazy_zeros(*shape, dtype=dtype))

    @abstractmethod
    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        """Fix `function` to the examples' shapes. They may be on the meta device."""

    @abstractmethod
    def pack_linear(
        self,
        weights: FloatWeights,
        gated: bool = False,
        weight_format: WeightFormat = "bf16",
    ) -> Linear:
        """Take a checkpoint's [outputs, inputs] matrix into this back end's layout."""

    def pack_table(self, weights: FloatWeights, gated: bool, weight_format: WeightFormat) -> Linear:
        """A layer whose rows can be picked, by `embed` or `experts`."""
        return self.pack_linear(weights, gated, weight_format)

    @abstractmethod
    def new_kv_cache(
        self, pages: int, heads: int, page_size: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        """One layer's [at least pages, 2, heads, page_size, head_dim], in any order inside."""

    @abstractmethod
    def embed(
        self, table: Linear, ids: Tensor, coefficients: Tensor, residual: Tensor | None
    ) -> Tensor:
        """Mix rows of `table`. `ids` and `coefficients` are [rows, table rows to mix]."""

    @abstractmethod
    def linear(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor: ...

    def qkv(self, x: Tensor, layer: Linear, norm: Norm) -> Tensor:
        """The layer before attention, for which a device may have a kernel of its own."""
        return self.linear(x, layer, norm)

    @abstractmethod
    def mlp(self, x: Tensor, layer: Mlp, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def experts(self, x: Tensor, layer: Experts, residual: Tensor | None = None) -> Tensor:
        """The chosen experts' results, weighted by the softmax of their scores."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def rotations(self, positions: Tensor, rotary: Rotary) -> Tensor:
        """[rows, axes] positions to [rows, head_dim] float32: the cosines, then the sines."""

    @abstractmethod
    def rotate_and_cache(
        self,
        qkv: Tensor,
        head_norms: tuple[Norm, Norm] | None,
        rotations: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, return the queries."""

    @abstractmethod
    def paged_attention(
        self, queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float
    ) -> Tensor:
        """Causal attention. Each sequence has as many rows, its first at index `starts[i]`."""

    @abstractmethod
    def packed_attention(
        self,
        qkv: Tensor,
        heads: int,
        rotations: Tensor | None,
        bounds: Tensor,
        weight_format: WeightFormat = "bf16",
    ) -> Tensor:
        """Attention within runs of rows. `bounds` is [rows, 2]: where each row's run lies.

        With `w8a8`, queries and keys may be rounded to bytes.
        """

    @abstractmethod
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        """Ids and raw log-probabilities, [rows, 1 + MAX_TOP_LOGPROBS]: the draw, then the best."""

    @abstractmethod
    def all_reduce(self, x: Tensor, shard: Shard) -> Tensor:
        """The sum of `x` over the ranks."""

    @abstractmethod
    def all_gather(self, x: Tensor, shard: Shard, width: int) -> Tensor:
        """The ranks' columns side by side, cut to `width`."""

    def gather_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """Returns `x[indices]`. Both have as many rows, and real rows index only real rows."""
        return x.index_select(0, indices)

    def tap(self, name: str, x: Tensor) -> Tensor:
        """Marks a value that `verify` compares with transformers. Serving ignores it."""
        return x

    def row_parallel(
        self, op: Callable[..., Tensor], shard: Shard, residual: Tensor | None
    ) -> Tensor:
        """The whole result of an op whose inputs are split between the ranks."""
        if shard.tp_size == 1:
            return op(residual=residual)
        total = self.all_reduce(op(residual=None), shard)
        return total if residual is None else self.add(total, residual)

    def gather_columns(self, x: Tensor, shard: Shard, width: int) -> Tensor:
        """The whole result of an op whose outputs are split between the ranks."""
        return x if shard.tp_size == 1 else self.all_gather(x, shard, width)
