"""Gated DeltaNet's convolution and delta rule in plain PyTorch, at static shapes.

The delta rule takes the chunked form of Yang et al. (2024), "Gated Delta Networks". Each sequence
is padded to whole chunks, so no product mixes two sequences, and a NaN stays in its own.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.batches import StateBatch
from vlm_server.kernels.layers import DeltaRule
from vlm_server.kernels.reference.attention import arange, find_ranges

MIN_CHUNK, MAX_CHUNK = 16, 64
SAVES_AT_ONCE = 32  # bounds the temporary states: one of Qwen3.5-27B's takes 3 MiB in each layer
MAX_INPUT = 2.0**40  # a larger input could overflow, and is treated as NaN
L2_EPS = 1e-6


class Chunks(NamedTuple):
    """A ragged batch's rows, laid out in chunks that each belong to one sequence."""

    rows: Tensor  # [chunks, chunk size]: the batch's row for each entry
    is_real: Tensor  # [chunks, chunk size]: false after a sequence's last row
    sequences: Tensor  # [chunks]
    is_first: Tensor | None  # [chunks]: it starts its sequence. None if all do
    entries: Tensor  # [rows]: each row's index in the flattened `rows`


def causal_conv(x: Tensor, taps: Tensor, history: Tensor, states: StateBatch) -> Tensor:
    depth, starts = history.shape[1], states.query_starts
    before = _read(history, states.initial_slots).flatten(0, 1)
    inputs = torch.cat([before, x.float()])
    rows = arange(len(x), x)
    sequences = find_ranges(rows, starts[1:-1])
    # [rows, taps]: each tap's row in `x`, and its index in `inputs`.
    tapped = rows[:, None] + arange(depth + 1, x) - depth
    offsets = tapped - starts.index_select(0, sequences)[:, None]
    windows = torch.where(
        offsets < 0, (sequences[:, None] + 1) * depth + offsets, tapped + len(before)
    )
    out = inputs.index_select(0, windows[:, 0]) * taps[0]
    for tap in range(1, depth + 1):
        out = out + inputs.index_select(0, windows[:, tap]) * taps[tap]
    saved = windows.index_select(0, states.saves[:, 0])[:, 1:]
    _write(history, states.saves[:, 1], inputs[saved])
    return F.silu(out).to(x.dtype)


def delta_rule(
    qkv: Tensor,
    zba: Tensor,
    layer: DeltaRule,
    state: Tensor,
    states: StateBatch,
    saves_at_once: int = SAVES_AT_ONCE,
) -> Tensor:
    heads, key_dim, value_dim = state.shape[1:]
    z, ba = zba.split([heads * value_dim, 2 * heads], 1)
    chunks = _lay_out(states, len(qkv))
    x = torch.cat([qkv, ba], 1)[chunks.rows]
    # Zero times NaN is NaN, so a row with one would spoil the earlier rows of its chunk, and their
    # snapshots. It is computed as padding, and `nans` marks its results and the later ones.
    is_finite = (x.abs() <= MAX_INPUT).all(2)
    is_used = (chunks.is_real & is_finite)[..., None]
    nans = torch.where((chunks.is_real & ~is_finite).float().cumsum(1) > 0, torch.nan, 0.0)
    key_width = layer.num_key_heads * key_dim
    widths = [key_width, key_width, heads * value_dim, heads, heads]
    q, k, v, b, a = x.masked_fill(~is_used, 0).float().split(widths, 2)

    # From here on, tensors are [chunks, value heads, chunk size, ...].
    q, k = _unit_heads(q, key_dim, heads) * key_dim**-0.5, _unit_heads(k, key_dim, heads)
    v = v.unflatten(2, (heads, value_dim)).transpose(1, 2)
    beta = b.sigmoid().mT[..., None]
    log_decays = (-layer.decay_rates * F.softplus(a + layer.dt_bias) * is_used).mT[..., None]
    between, from_start = _decays_between(log_decays), log_decays.cumsum(2).exp()
    # Row t adds the outer product of k[t] and updates[t] to the state. The updates solve a
    # triangular system, and are `writes - reads @ start` for a chunk that begins at state `start`.
    solver = _invert_unit_lower(beta * between * (k @ k.mT))
    writes, reads = solver @ (beta * v), solver @ (beta * from_start * k)
    from_start = from_start + nans[:, None, :, None]

    starts = _read(state, states.initial_slots.index_select(0, chunks.sequences))
    if chunks.is_first is not None:
        to_end = (k * between[:, :, -1, :, None]).mT
        transitions = from_start[:, :, -1:] * _identity(key_dim, k) - to_end @ reads
        starts = _scan(starts, chunks.is_first, transitions, to_end @ writes)
        del to_end, transitions
    updates = writes - reads @ starts
    out = from_start * (q @ starts) + (between * (q @ k.mT)) @ updates

    for saves in states.saves.split(saves_at_once):
        entries = chunks.entries.index_select(0, saves[:, 0])
        chunk = entries // k.shape[2]
        keys = k.index_select(0, chunk) * _select_rows(between, entries)[..., None]
        kept = starts.index_select(0, chunk) * _select_rows(from_start, entries)[..., None]
        _write(state, saves[:, 1], kept + keys.mT @ updates.index_select(0, chunk))

    out = F.rms_norm(_select_rows(out, chunks.entries), (value_dim,), eps=layer.norm.eps)
    return ((out * layer.norm.weight).flatten(1) * F.silu(z.float())).to(qkv.dtype)


def _lay_out(states: StateBatch, num_rows: int) -> Chunks:
    """Makes as many chunks as any batch of this shape can need. Unused ones have no real rows."""
    starts, num_seqs = states.query_starts, len(states.initial_slots)
    query_len = states.max_query_len or num_rows
    # Each sequence may waste almost a chunk, so a graph for many sequences takes small ones.
    size = min(max(num_rows // num_seqs, MIN_CHUNK), MAX_CHUNK, query_len)
    max_per_seq = (query_len + size - 1) // size
    count = min(num_seqs * max_per_seq, (num_rows + num_seqs * (size - 1)) // size)

    counts = (starts[1:] - starts[:-1] + size - 1) // size
    firsts = counts.cumsum(0, dtype=torch.int32) - counts  # each sequence's first chunk
    indices, all_rows = arange(count, starts), arange(num_rows, starts)
    sequences = find_ranges(indices, firsts[1:])
    shifts = firsts * size - starts[:-1]  # from a sequence's rows to their entries
    rows = (indices * size - shifts.index_select(0, sequences))[:, None] + arange(size, starts)
    entries = all_rows + shifts.index_select(0, find_ranges(all_rows, starts[1:-1]))
    return Chunks(
        rows.clamp(max=num_rows - 1),
        rows < starts[1:].index_select(0, sequences)[:, None],
        sequences,
        indices == firsts.index_select(0, sequences) if max_per_seq > 1 else None,
        entries.clamp(max=count * size - 1),
    )


def _scan(initial: Tensor, is_first: Tensor, transitions: Tensor, additions: Tensor) -> Tensor:
    """Returns each chunk's start: its `initial` state if `is_first`, else the previous one's end.

    A chunk takes the state S to `transitions @ S + additions`.
    """
    starts = [initial[0]]
    for n in range(1, len(initial)):
        carried = torch.baddbmm(additions[n - 1], transitions[n - 1], starts[-1])
        starts.append(torch.where(is_first[n], initial[n], carried))
    return torch.stack(starts)


def _decays_between(log_decays: Tensor) -> Tensor:
    """Returns [..., i, j]: the product of the decays after row j up to row i, or 0 if j > i.

    Each range has its own sum. A difference of two cumulative sums would lose the small decays
    that follow a large one.
    """
    rows = arange(log_decays.shape[-2], log_decays)
    return (log_decays * (rows[:, None] > rows)).cumsum(-2).exp() * (rows[:, None] >= rows)


def _invert_unit_lower(matrices: Tensor) -> Tensor:
    """Inverts I + L, where L is the part of `matrices` below the diagonal.

    It merges the inverses of diagonal blocks, doubling their size. A power series in L would take
    as few products, but its terms grow beyond float32's precision when keys repeat.
    """
    size = matrices.shape[-1]
    rows, inverse = arange(size, matrices), _identity(size, matrices)
    for level in range((size - 1).bit_length()):
        blocks = rows // (1 << level)
        joins_a_pair = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        corners = matrices * joins_a_pair
        inverse = inverse - (inverse @ corners @ inverse if level else corners)
    return inverse


def _unit_heads(x: Tensor, key_dim: int, value_heads: int) -> Tensor:
    """Scales each head of [chunks, size, width] to length 1, and repeats it for its value heads."""
    x = x.unflatten(2, (-1, key_dim)).transpose(1, 2)
    x = x * ((x * x).sum(3, keepdim=True) + L2_EPS).rsqrt()
    return x[:, :, None].expand(-1, -1, value_heads // x.shape[1], -1, -1).flatten(1, 2)


def _select_rows(x: Tensor, entries: Tensor) -> Tensor:
    """Turns [chunks, heads, chunk size, width] into [entries, heads, width]."""
    return x.transpose(1, 2).flatten(0, 1).index_select(0, entries)


def _read(pool: Tensor, slots: Tensor) -> Tensor:
    is_empty = (slots == 0).view(-1, *[1] * (pool.ndim - 1))
    return pool.index_select(0, slots).masked_fill(is_empty, 0)


def _write(pool: Tensor, slots: Tensor, values: Tensor) -> None:
    pool.index_put_((slots,), values)  # after a reshape, Neuron's compiler could copy the pool


def _identity(size: int, like: Tensor) -> Tensor:
    rows = arange(size, like)
    return (rows[:, None] == rows).float()
