"""The records of weights that the ops take."""

from typing import Literal, NamedTuple

from torch import Tensor

from vlm_server.kernels.hadamard import hadamard

Activation = Literal["gelu", "gelu_tanh", "gated_silu", "quick_gelu", "gated_gelu_tanh"]
GateActivation = Literal["sigmoid", "gelu_tanh"]


class Norm(NamedTuple):
    """A LayerNorm if it has a bias, and otherwise an RMSNorm.

    A row that is wider than `weight` is normalised in groups of that width, such as heads.
    """

    weight: Tensor
    bias: Tensor | None
    eps: float


class FloatWeights(NamedTuple):
    """A layer's weights as the reader of an unquantized checkpoint gives them to a back end."""

    matrix: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class QuantizedWeights(NamedTuple):
    """A layer's weights in four or eight bits. A weight is (value - zero point) * scale.

    Each `group_size` consecutive columns of a row share a scale and a zero point. The group size is
    a multiple of 32, and the columns are padded to whole groups.
    """

    values: Tensor  # [outputs, columns]: uint8 with one value in each, or float8_e4m3fn
    bits: int  # 4 or 8
    scales: Tensor  # [outputs, groups] float32
    # [outputs, groups] float32, or None for FP8. With four bits they are multiples of 1/16 below
    # 16, and with eight bits integers below 256.
    zero_points: Tensor | None
    inputs: int
    bias: Tensor | None = None
    # [columns] int32: the input that each column multiplies, or -1 for a padding column. Without
    # it, column i multiplies input i, and the columns from `inputs` on are padding.
    input_order: Tensor | None = None
    input_scales: Tensor | None = None  # [columns] float32: a further factor of each column
    hadamard: bool = False  # the rows were rounded after `transform_weights`

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def columns(self, rows: slice = slice(None)) -> Tensor:
        """Returns some rows' weights as [rows, columns] float32, with the padding columns."""
        groups = self.values[rows].float().unflatten(1, (-1, self.group_size))
        if self.zero_points is not None:
            groups = groups - self.zero_points[rows, :, None]
        columns: Tensor = (groups * self.scales[rows, :, None]).flatten(1)
        columns = hadamard(columns) if self.hadamard else columns
        return columns if self.input_scales is None else columns * self.input_scales


Weights = FloatWeights | QuantizedWeights


class LowRank(NamedTuple):
    """What one adapter adds to a layer's matrix: b @ a. The rank may be 0."""

    a: Tensor  # [rank, inputs] float32
    b: Tensor  # [outputs, rank] float32, times the adapter's scale


class Lora(NamedTuple):
    """All adapters' updates of one layer, as a back end's `pack_lora` returns them."""

    # int32: each row's adapter, counted from 1, or 0 for none. A single entry holds for all rows.
    # The runner writes it before a graph runs, and all layers of a tower share it.
    row_adapters: Tensor
    a: Tensor  # in the back end's layout
    b: Tensor | None  # None if the back end keeps it with `a`
    table: Tensor  # int32: says which parts of the weights belong to which adapter


class Linear(NamedTuple):
    """A linear layer, as a back end's `pack_linear` or `pack_table` returns it."""

    weight: Tensor  # in the back end's layout
    bias: Tensor | None
    inputs: int
    outputs: int
    scales: Tensor | None = None  # dequantization scales, if the weights are integers
    layout: int = 0  # identifies the layout, if the back end has several
    gate: Tensor | None = None  # the gate projection, if the back end stores it separately
    input_scales: Tensor | None = None  # per-input factors; the weight columns were divided by them
    # [4] float32: the lowest and highest input, after any norm, and then the lowest and highest
    # output, before any residual.
    clamps: Tensor | None = None
    # These describe a layer that was packed from `QuantizedWeights`.
    bits: int = 0
    group_size: int = 0
    group_scales: Tensor | None = None
    zero_points: Tensor | None = None  # None if the back end keeps them in `group_scales`
    input_order: Tensor | None = None  # as in `QuantizedWeights`; the reference ops invert it
    hadamard: bool = False
    lora: Lora | None = None


class Mlp(NamedTuple):
    """A two-layer MLP and the norm before it."""

    norm: Norm
    up: Linear  # if gated: the gate projection's rows, then the up projection's
    down: Linear
    activation: Activation
    # The gate projection, if it has clamps of its own and so is not part of `up`. Both are then
    # packed as layers that are not gated.
    gate: Linear | None = None


class Experts(NamedTuple):
    """A mixture of gated MLPs. Each row goes through the `top_k` with the highest router scores."""

    norm: Norm
    router: Linear
    up: Linear  # all experts' gate projections, then all experts' up projections
    down: Linear  # all experts' down projections
    top_k: int
    renormalize: bool = True  # the softmax is over the chosen experts' scores, not over all
    activation: Activation = "gated_silu"
    router_norm: Norm | None = None  # replaces `norm` for the router's input
    expert_scales: Tensor | None = None  # [experts] float32: multiplies a chosen expert's weight


class DeltaRule(NamedTuple):
    """The constants of a Gated DeltaNet layer. The vectors are [value heads] float32."""

    num_key_heads: int
    decay_rates: Tensor  # a token multiplies the state by exp(-rate * softplus(a + dt_bias))
    dt_bias: Tensor
    norm: Norm  # applied to each head's output, before the gate


class Rotary(NamedTuple):
    """The constants of a rotary position embedding (RoPE or M-RoPE)."""

    frequencies: Tensor  # [rotary_dim / 2] float32
    axes: Tensor  # [rotary_dim / 2] int32: the position axis that each frequency reads
    scale: float = 1.0  # multiplies the cosines and sines: YaRN's attention factor
