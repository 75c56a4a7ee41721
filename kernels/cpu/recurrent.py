"""Records Gated DeltaNet's two ops, with fields in the order of their structs in native/."""

from typing import Any

from torch import Tensor

from vlm_server.kernels.batches import StateBatch
from vlm_server.kernels.cpu.fields import check_floats, check_shape, norm_fields, require
from vlm_server.kernels.cpu.recording import new_output, record
from vlm_server.kernels.layers import DeltaRule

MAX_TAPS = 8  # as in native/causal_conv.h
MAX_KEY_DIM = 256  # as in native/delta_rule.h


def causal_conv(x: Tensor, taps: Tensor, history: Tensor, states: StateBatch, lanes: int) -> Tensor:
    num_taps, channels = taps.shape
    require(num_taps <= MAX_TAPS, f"a convolution of {num_taps} taps")
    require(channels % lanes == 0, f"a convolution of {channels} channels")
    check_shape(x, (x.shape[0], channels))
    check_floats(history, (history.shape[0], num_taps - 1, channels))
    check_floats(taps, (num_taps, channels))
    fields = x, taps, history, channels, num_taps, *_batch_fields(states)
    return record("causal_conv", new_output(x, channels), *fields)


def delta_rule(
    qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch, lanes: int
) -> Tensor:
    """Records the delta rule. The kernel orders each head's state in its own way, by panels."""
    rows, (heads, key_dim, value_dim) = qkv.shape[0], state.shape[1:]
    key_heads, width = layer.num_key_heads, heads * value_dim
    fits = key_dim <= MAX_KEY_DIM and key_dim % lanes == value_dim % lanes == 0
    require(fits, f"linear attention heads of {key_dim} by {value_dim}")
    require(heads % key_heads == 0, f"{heads} value heads for {key_heads} key heads")
    check_shape(qkv, (rows, 2 * key_heads * key_dim + width))
    check_shape(zba, (rows, width + 2 * heads))
    check_floats(state, (state.shape[0], heads, key_dim, value_dim))
    check_floats(layer.decay_rates, (heads,))
    check_floats(layer.dt_bias, (heads,))
    check_shape(layer.norm.weight, (value_dim,))
    tensors = qkv, zba, layer.decay_rates, layer.dt_bias, state
    sizes = key_heads, heads, key_dim, value_dim
    fields = *tensors, *sizes, *norm_fields(layer.norm), *_batch_fields(states)
    return record("delta_rule", new_output(qkv, width), *fields)


def _batch_fields(states: StateBatch) -> tuple[Any, ...]:
    num_seqs, num_saves = states.initial_slots.shape[0], states.saves.shape[0]
    check_shape(states.query_starts, (num_seqs + 1,))
    return states.query_starts, states.initial_slots, states.saves, num_seqs, num_saves
