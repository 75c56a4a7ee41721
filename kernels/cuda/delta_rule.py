"""The gated delta rule, token by token: for decode steps and their draft tokens.

A program keeps one head's state in registers. It reads it once, and writes it once for each save.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.batches import StateBatch
from vlm_server.kernels.cuda.saves import saves_before
from vlm_server.kernels.layers import DeltaRule

L2_EPS = tl.constexpr(1e-6)


class Heads(NamedTuple):
    """A layer's sizes, in the order that the kernels take them."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    block_k: int  # the two sizes, padded for a tile
    block_v: int

    @classmethod
    def of(cls, layer: DeltaRule, state: Tensor) -> "Heads":
        heads, key_dim, value_dim = state.shape[1:]
        block_k, block_v = (max(16, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim))
        return cls(layer.num_key_heads, heads, key_dim, value_dim, block_k, block_v)


def stepwise_delta_rule(
    qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch
) -> Tensor:
    """Returns the real rows' results. Those of padding rows are left unwritten."""
    heads, num_saves = Heads.of(layer, state), len(states.saves)
    out = qkv.new_empty(len(qkv), heads.value_heads * heads.value_dim)
    constants = layer.decay_rates, layer.dt_bias, layer.norm.weight, layer.norm.eps
    batch = *states[:3], num_saves, triton.next_power_of_2(num_saves)
    _step[(len(states.initial_slots), heads.value_heads)](
        qkv, zba, *constants, state, out, *batch, *heads, num_warps=8
    )
    return out


@triton.jit
def head_pointers(
    qkv: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tl.tensor:
    """Returns where a value head's query, key and value start in each of `rows`."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    start = qkv + rows.to(tl.int64) * (2 * KEYS + HEADS * VALUE_DIM)
    query = start + head // (HEADS // KEY_HEADS) * KEY_DIM
    return query, query + KEYS, start + 2 * KEYS + head * VALUE_DIM


@triton.jit
def log_decay(a: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + tl.load(dt_bias + head)
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the slow decays, which matter over thousands of tokens.
    log1p = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return -tl.load(rates + head) * (tl.maximum(x, 0) + log1p)


@triton.jit
def gated_norm(
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Returns norm(x) * SiLU(z), over the last axis."""
    z = z.to(tl.float32)
    inv_rms = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + eps)
    return x * inv_rms * weight.to(tl.float32) * z * tl.sigmoid(z)


@triton.jit(do_not_specialize=["num_saves"])
def _step(
    qkv: tl.tensor,
    zba: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    initial_slots: tl.tensor,
    saves: tl.tensor,
    num_saves: tl.tensor,
    SAVES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    begin, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if begin == end:
        return
    keys, values = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    cells = (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    slot = tl.load(initial_slots + sequence).to(tl.int64)
    state = tl.load(pool + slot * SLOT + cells, tl.where(slot != 0, is_cell, False), 0)
    weight = tl.load(norm_weight + values, is_value, 0)
    first_save = saves_before(saves, num_saves, begin, SAVES)
    for index in range(end - begin):
        row = begin.to(tl.int64) + index
        query, key, value = head_pointers(qkv, row, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
        q = tl.load(query + keys, is_key, 0).to(tl.float32)
        k = tl.load(key + keys, is_key, 0).to(tl.float32)
        v = tl.load(value + values, is_value, 0).to(tl.float32)
        gates = zba + row * HEADS * (VALUE_DIM + 2)
        z = tl.load(gates + head * VALUE_DIM + values, is_value, 0)
        b = tl.load(gates + HEADS * VALUE_DIM + head).to(tl.float32)
        a = tl.load(gates + HEADS * (VALUE_DIM + 1) + head)
        q *= tl.rsqrt((tl.sum(q * q) + L2_EPS) * KEY_DIM)
        k *= tl.rsqrt(tl.sum(k * k) + L2_EPS)

        state *= tl.exp(log_decay(a, rates, dt_bias, head))
        update = (v - tl.sum(state * k[:, None], 0)) / (1 + tl.exp(-b))
        state += k[:, None] * update[None, :]
        result = gated_norm(tl.sum(state * q[:, None], 0), z, weight, eps, VALUE_DIM)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + values, result, is_value)

        end_save = saves_before(saves, num_saves, row + 1, SAVES)
        for save in range(first_save, end_save):
            target = tl.load(saves + 2 * save + 1).to(tl.int64)
            tl.store(pool + target * SLOT + cells, state, is_cell)
        first_save = end_save
