"""The description of a model's layers that planning, `bench` and `profile` read, without torch.

All sizes are those of one tensor-parallel rank.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

MAX_ROWS_PER_PART = 4096  # the most rows of a vision layer's MLP that the CPU kernels take at once

# A matmul's number format, named by the bit widths of its weights (w) and activations (a). A back
# end may use a more precise format instead. w8a8 has one scale for each row on both sides, and
# w8a8_grouped and w4a8 have one for each group of inputs.
WeightFormat = Literal["bf16", "w16a16", "w8a16", "w8a8", "w8a8_grouped", "w4a8"]
Role = Literal[
    "qkv",
    "attention_output",
    "attention_gate",
    "recurrent_input",  # a recurrent layer's projections of the hidden state
    "recurrent_output",
    "router",
    "mlp_up",
    "mlp_down",
    "per_layer_input",  # computes, gates or projects Gemma 4's extra embedding for each layer
    "draft_input",  # reduces a draft head's joined inputs to one hidden state
    "embedding",
    "head",
    "patch_embedding",
    "merger",
]

# The roles whose matrices are w8a16 in a model with a grouped format. The loader, planning and
# `verify` all read this through `format_for`.
EIGHT_BIT_ROLES: frozenset[Role] = frozenset({"embedding", "head"})

# An expert's intermediate size is padded to a multiple of this, so that each expert's weights start
# at a tile boundary.
EXPERT_ROWS = 32
CPU_INPUT_GROUP = 64  # the CPU's integer formats take a matrix's inputs in groups of this size
GROUP_BYTES = 4  # what a group's scale and zero point take in the CPU kernels


def format_for(role: Role, weight_format: WeightFormat) -> WeightFormat:
    """Returns the format of a matrix in a model whose matrices mostly have `weight_format`."""
    is_grouped = weight_format in ("w4a8", "w8a8_grouped")
    return "w8a16" if is_grouped and role in EIGHT_BIT_ROLES else weight_format


def is_quantized(weight_format: WeightFormat) -> bool:
    return weight_format not in ("bf16", "w16a16")


class StoredFormat(NamedTuple):
    """The sizes of a matrix that its checkpoint stores quantized, and that is served so."""

    bits: int
    group_size: int  # the inputs that share a scale; 0 for all of them


class MatrixSpec(NamedTuple):
    """A weight matrix, or one for each expert.

    A gated MLP's gate is counted in `mlp_up`. A shared expert is an MLP, and its gate a `router`.
    """

    role: Role
    outputs: int
    inputs: int
    weight_format: WeightFormat = "bf16"
    num_experts: int = 1
    experts_per_token: int = 1
    uses_per_row: float = 1  # matmuls per token or patch; 0 for a table that is only looked up
    stored: StoredFormat | None = None  # it takes precedence over `weight_format`


class AttentionSpec(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # the most keys that a query attends to


class PoolDemand(NamedTuple):
    """What a cache group's pool is sized for. All groups of a model get the same demand."""

    conversations: float  # running, or kept in the prefix cache
    conversation_pages: int  # the KV pages that the tokens of one conversation fill
    page_size: int


# Each kind of cache states its own sizes, so that planning names no kind. They are not NamedTuples,
# which would compare equal to any other kind with the same sizes.
@dataclass(frozen=True)
class _KvCache:
    num_kv_heads: int
    head_dim: int

    multiply_adds: ClassVar[int] = 0  # for each token, besides those of attention

    def page_bytes(self, page_size: int, kv_itemsize: int) -> int:
        """Returns the size of one page of one layer."""
        return 2 * self.num_kv_heads * self.head_dim * page_size * kv_itemsize


@dataclass(frozen=True)
class FullAttentionCache(_KvCache):
    """A cache that keeps KV pages for every token of a sequence."""

    name: ClassVar[str] = "full attention"

    def pool_pages(self, least: int, demand: PoolDemand) -> int:
        """Returns the pages that meet `demand`. One sequence needs `least` pages to finish."""
        return max(least, round(demand.conversations * demand.conversation_pages))


@dataclass(frozen=True)
class SlidingWindowCache(_KvCache):
    """A cache that keeps only the KV pages that a sequence's next tokens can attend to."""

    window: int  # the most keys up to a query, its own included
    bidirectional_spans: bool = False  # an image's token also attends to the rest of its image

    name: ClassVar[str] = "sliding window"

    def pool_pages(self, least: int, demand: PoolDemand) -> int:
        """Gives each conversation two windows: the one at its end, and one for a prefix hit."""
        windows = 2 * (math.ceil(self.window / demand.page_size) + 1)
        all_tokens = demand.conversations * demand.conversation_pages
        return max(least, round(min(least + demand.conversations * windows, all_tokens)))


@dataclass(frozen=True)
class RecurrentStateCache:
    """A cache of one fixed size for each sequence: a Gated DeltaNet layer's state.

    Its pool's pages are slots, each of which holds one state.
    """

    conv_channels: int
    conv_taps: int  # the state has the last `conv_taps - 1` inputs of the convolution
    num_heads: int  # value heads, each with a float32 matrix of key_dim x value_dim
    key_dim: int
    value_dim: int

    name: ClassVar[str] = "recurrent state"

    @property
    def history_shape(self) -> tuple[int, int]:
        return self.conv_taps - 1, self.conv_channels

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.key_dim, self.value_dim

    @property
    def multiply_adds(self) -> int:
        """A token's cost: the convolution, and the state's products with k, the update and q."""
        return self.conv_taps * self.conv_channels + 3 * math.prod(self.state_shape)

    def page_bytes(self, page_size: int, kv_itemsize: int) -> int:
        return 4 * (math.prod(self.history_shape) + math.prod(self.state_shape))

    def pool_pages(self, least: int, demand: PoolDemand) -> int:
        """Gives each conversation four slots, for its state and snapshots, and the first twelve.

        The first gets more because its next turn saves snapshots before the old ones are evicted.
        """
        return least + int(4 * demand.conversations + 8 * min(demand.conversations, 1))


CacheSpec = FullAttentionCache | SlidingWindowCache | RecurrentStateCache


class LayerSpec(NamedTuple):
    matrices: tuple[MatrixSpec, ...]
    attention: AttentionSpec | None  # None in a recurrent layer
    cache: CacheSpec | None = None  # None in an encoder, or if it reads another layer's cache
    is_tail: bool = False  # it runs only for the rows whose logits are wanted
    has_clamps: bool = False  # its projections clamp their inputs and outputs


class HostTableSpec(NamedTuple):
    """An embedding table that is never loaded. Each step reads its tokens' rows from the file."""

    tensor: str  # its name in the checkpoint
    num_rows: int
    width: int
    placeholder_row: int  # the row for the tokens of an image or a video
    scale: float = 1.0  # multiplies the rows


class ModelSpec(NamedTuple):
    layers: tuple[LayerSpec, ...]
    others: tuple[MatrixSpec, ...]  # before and after the layers, such as embeddings and the head
    host_table: HostTableSpec | None = None  # its rows arrive in `Batch.host_embeddings`

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return *self.others, *(matrix for layer in self.layers for matrix in layer.matrices)

    def followed_by(self, other: "ModelSpec") -> "ModelSpec":
        return self._replace(layers=self.layers + other.layers, others=self.others + other.others)

    def with_role_formats(self) -> "ModelSpec":
        """Widens the matrices whose roles keep more bits than the others."""

        def widened(matrices: tuple[MatrixSpec, ...]) -> tuple[MatrixSpec, ...]:
            return tuple(
                m._replace(weight_format=format_for(m.role, m.weight_format)) for m in matrices
            )

        layers = tuple(layer._replace(matrices=widened(layer.matrices)) for layer in self.layers)
        return self._replace(layers=layers, others=widened(self.others))

    @property
    def cache_groups(self) -> tuple[CacheSpec, ...]:
        """The distinct cache specs, a recurrent one last. Layers with equal specs share a pool."""
        distinct = dict.fromkeys(layer.cache for layer in self.layers if layer.cache)
        return tuple(sorted(distinct, key=lambda cache: isinstance(cache, RecurrentStateCache)))
