"""The gated delta rule for prompts, in the chunked form that `reference/recurrent.py` explains.

`_prepare` computes what does not depend on the state, for all chunks at once. `_scan` then carries
each sequence's state through its chunks, and saves it after any row. `_finish` applies the norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.batches import StateBatch
from vlm_server.kernels.cuda.delta_rule import L2_EPS, Heads, gated_norm, head_pointers, log_decay
from vlm_server.kernels.cuda.saves import saves_before
from vlm_server.kernels.cuda.tiles import find_tile, max_tiles, pick
from vlm_server.kernels.layers import DeltaRule

LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(1 << LEVELS.value)
SCAN_VALUES = 32  # the columns of a head's state that one program carries
FINISH_HEADS = 16
MAX_INPUT = tl.constexpr(2.0**40)  # a larger input could overflow, and is treated as NaN


def chunked_delta_rule(
    qkv: Tensor, zba: Tensor, layer: DeltaRule, state: Tensor, states: StateBatch
) -> Tensor:
    """Returns the real rows' results. Those of padding rows are undefined."""
    heads, num_rows, chunk = Heads.of(layer, state), len(qkv), CHUNK.value
    num_seqs, num_saves = len(states.initial_slots), len(states.saves)
    # For each row and head: its rows of the chunk's solver and scores, and in `factors` its log
    # decay, its key's scale and its query's scale.
    matrices = state.new_empty(num_rows, heads.value_heads, 2, chunk)
    factors = state.new_empty(num_rows, heads.value_heads, 3)
    shared = qkv, matrices, factors, "tf32x3" if qkv.dtype == torch.float32 else "tf32"

    num_chunks = max_tiles(num_rows, num_seqs, states.max_query_len or num_rows, chunk)
    sequences = states.query_starts, num_seqs, triton.next_power_of_2(num_seqs)
    _prepare[(num_chunks, heads.value_heads)](
        *shared, zba, layer.decay_rates, layer.dt_bias, *sequences, *heads[:4]
    )
    results = state.new_empty(num_rows, heads.value_heads * heads.value_dim)
    batch = *states[:3], num_saves, triton.next_power_of_2(num_saves)
    _scan[(triton.cdiv(heads.value_dim, SCAN_VALUES), heads.value_heads, num_seqs)](
        *shared,
        state,
        results,
        *batch,
        *heads._replace(block_v=SCAN_VALUES),
        num_stages=1,
        num_warps=8,
    )
    out, sizes = qkv.new_empty(results.shape), (heads.value_heads, heads.value_dim, heads.block_v)
    _finish[(num_rows, triton.cdiv(heads.value_heads, FINISH_HEADS))](
        results, zba, layer.norm.weight, layer.norm.eps, out, *sizes, FINISH_HEADS
    )
    return out


@triton.jit
def _load_finite(
    starts: tl.tensor, is_real: tl.tensor, dims: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Returns [rows, dims] float32 with zeros in place of NaN, and a mask of the rows without one.

    Zero times NaN is NaN, so one would spoil its chunk's earlier rows, and their snapshots.
    """
    mask = is_real[:, None] & (dims < DIM)[None, :]
    x = tl.load(starts[:, None] + dims[None, :], mask, 0).to(tl.float32)
    is_finite = tl.abs(x) <= MAX_INPUT
    return tl.where(is_finite, x, 0), tl.min(is_finite.to(tl.int32), 1) == 1


@triton.jit(do_not_specialize=["num_seqs"])
def _prepare(
    qkv: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    PRECISION: tl.constexpr,
    zba: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    query_starts: tl.tensor,
    num_seqs: tl.tensor,
    SEQS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Stores a chunk's solver and query-key scores, and its rows' log decays and scales.

    The queries' scales are NaN from the first row with a NaN on.
    """
    _, first, end = find_tile(query_starts, num_seqs, tl.program_id(0), SEQS, CHUNK)
    if first >= end:
        return
    head, lanes = tl.program_id(1), tl.arange(0, CHUNK)
    rows = first.to(tl.int64) + lanes
    is_real, i, j = rows < end, lanes[:, None], lanes[None, :]
    query, key, value = head_pointers(qkv, rows, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
    # Heads are read in pieces, so that the tiles fit in registers.
    qk, kk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    q_squares, is_finite = tl.zeros([CHUNK], tl.float32), lanes >= 0
    for dim in range(0, KEY_DIM, CHUNK):
        q, is_q_finite = _load_finite(query, is_real, dim + lanes, KEY_DIM)
        k, is_k_finite = _load_finite(key, is_real, dim + lanes, KEY_DIM)
        qk = tl.dot(q, tl.trans(k), qk, PRECISION)
        kk = tl.dot(k, tl.trans(k), kk, PRECISION)
        q_squares += tl.sum(q * q, 1)
        is_finite &= is_q_finite & is_k_finite
    for dim in range(0, VALUE_DIM, CHUNK):
        is_finite &= _load_finite(value, is_real, dim + lanes, VALUE_DIM)[1]
    gates = zba + rows * HEADS * (VALUE_DIM + 2) + HEADS * VALUE_DIM + head
    b = tl.load(gates, is_real, 0).to(tl.float32)
    a = tl.load(gates + HEADS, is_real, 0).to(tl.float32)
    is_finite &= (tl.abs(a) <= MAX_INPUT) & (tl.abs(b) <= MAX_INPUT)
    beta = tl.where(is_finite, tl.sigmoid(b), 0)
    decays = tl.where(is_finite, log_decay(a, rates, dt_bias, head), 0)
    q_scales = tl.rsqrt((q_squares + L2_EPS) * KEY_DIM)
    k_scales = tl.rsqrt(tl.sum(tl.where(i == j, kk, 0), 1) + L2_EPS)

    between = tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, decays[:, None], 0), 0)), 0)
    between *= k_scales[None, :]
    scores = between * qk
    lower = between * (beta * k_scales)[:, None] * kk
    # This inverts I + lower by merging the inverses of diagonal blocks, doubling their size.
    inverse = tl.where(i == j, 1, tl.where((i == j + 1) & (j % 2 == 0), -lower, 0))
    for level in range(1, LEVELS):
        joins_a_pair = ((i >> level) == (j >> level) + 1) & ((j >> level) % 2 == 0)
        left = tl.dot(inverse, tl.where(joins_a_pair, lower, 0), None, PRECISION)
        inverse -= tl.dot(left, inverse, None, PRECISION)

    entries = rows * HEADS + head
    targets = matrices + entries[:, None] * 2 * CHUNK + j
    tl.store(targets, inverse * beta[None, :], is_real[:, None])
    tl.store(targets + CHUNK, scores, is_real[:, None])
    is_finite = lanes < tl.min(tl.where(is_finite, CHUNK, lanes))
    tl.store(factors + 3 * entries, decays, is_real)
    tl.store(factors + 3 * entries + 1, k_scales, is_real)
    tl.store(factors + 3 * entries + 2, tl.where(is_finite, q_scales, float("nan")), is_real)


@triton.jit(do_not_specialize=["num_saves"])
def _scan(
    qkv: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    PRECISION: tl.constexpr,
    pool: tl.tensor,
    results: tl.tensor,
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
    head, sequence = tl.program_id(1), tl.program_id(2)
    begin, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if begin == end:
        return
    lanes, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    values = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    cells = (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    is_cell = (keys < KEY_DIM)[:, None] & (values < VALUE_DIM)[None, :]
    slot = tl.load(initial_slots + sequence).to(tl.int64)
    state = tl.load(pool + slot * SLOT + cells, tl.where(slot != 0, is_cell, False), 0)
    first_save = saves_before(saves, num_saves, begin, SAVES)
    for first in range(begin, end, CHUNK):
        rows = (first + lanes).to(tl.int64)
        is_real, entries = rows < end, rows * HEADS + head
        query, key, value = head_pointers(qkv, rows, head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
        decays = tl.load(factors + 3 * entries, is_real, 0)
        k_scales = tl.load(factors + 3 * entries + 1, is_real, 0)
        q_scales = tl.load(factors + 3 * entries + 2, is_real, 0)
        from_start = tl.exp(tl.cumsum(decays, 0))
        sources = matrices + entries[:, None] * 2 * CHUNK + lanes[None, :]

        k = _load_finite(key, is_real, keys, KEY_DIM)[0]
        errors = _load_finite(value, is_real, values, VALUE_DIM)[0]
        errors -= (from_start * k_scales)[:, None] * tl.dot(k, state, None, PRECISION)
        updates = tl.dot(tl.load(sources, is_real[:, None], 0), errors, None, PRECISION)
        q = _load_finite(query, is_real, keys, KEY_DIM)[0]
        out = from_start[:, None] * tl.dot(q, state, None, PRECISION)
        out = tl.dot(tl.load(sources + CHUNK, is_real[:, None], 0), updates, out, PRECISION)
        targets = results + entries[:, None] * VALUE_DIM + values[None, :]
        tl.store(targets, out * q_scales[:, None], is_real[:, None] & (values < VALUE_DIM)[None, :])

        updates *= k_scales[:, None]
        end_save = saves_before(saves, num_saves, tl.minimum(first + CHUNK, end), SAVES)
        for save in range(first_save, end_save):
            last = tl.load(saves + 2 * save) - first
            saved = _state_after(last, state, k, updates, decays, q_scales, PRECISION)
            target = tl.load(saves + 2 * save + 1).to(tl.int64)
            tl.store(pool + target * SLOT + cells, saved, is_cell)
        first_save = end_save
        state = _state_after(CHUNK - 1, state, k, updates, decays, q_scales, PRECISION)


@triton.jit
def _state_after(
    last: tl.tensor,
    state: tl.tensor,
    k: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    q_scales: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Returns the state after row `last` of a chunk that begins at `state`."""
    lanes = tl.arange(0, CHUNK)
    decays = tl.where(lanes <= last, decays, 0)
    to_last = tl.exp(tl.sum(tl.where(lanes[None, :] > lanes[:, None], decays[None, :], 0), 1))
    updates = tl.where((lanes <= last)[:, None], updates * to_last[:, None], 0)
    q_scale = pick(q_scales, lanes == last)
    kept = tl.where(q_scale == q_scale, tl.exp(tl.sum(decays)), float("nan"))
    return tl.dot(tl.trans(k), updates, state * kept, PRECISION)


@triton.jit
def _finish(
    results: tl.tensor,
    zba: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * COUNT + tl.arange(0, COUNT)[:, None]
    columns, mask = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    x = tl.load(results + row * HEADS * DIM + columns, mask, 0)
    z = tl.load(zba + row * HEADS * (DIM + 2) + columns, mask, 0)
    weight = tl.load(norm_weight + dims, dims < DIM, 0)
    tl.store(out + row * HEADS * DIM + columns, gated_norm(x, z, weight, eps, DIM), mask)
