"""Gated DeltaNet's causal convolution."""

import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.batches import StateBatch
from vlm_server.kernels.cuda.saves import saves_before
from vlm_server.kernels.cuda.tiles import find_tile, max_tiles

TILE_ROWS, TILE_CHANNELS = 16, 128


def causal_conv(x: Tensor, taps: Tensor, history: Tensor, states: StateBatch) -> Tensor:
    """Returns the real rows' results. Those of padding rows are left unwritten."""
    (depth, channels), num_seqs = history.shape[1:], len(states.initial_slots)
    longest = states.max_query_len or len(x)
    rows = triton.next_power_of_2(min(longest, max(TILE_ROWS, depth)))
    out, counts = x.new_empty(x.shape), (num_seqs, len(states.saves))
    sizes = *map(triton.next_power_of_2, counts), channels, depth, rows, TILE_CHANNELS
    _convolve[(max_tiles(len(x), num_seqs, longest, rows), triton.cdiv(channels, TILE_CHANNELS))](
        x, taps, history, out, *states[:3], *counts, *sizes
    )
    return out


@triton.jit(do_not_specialize=["num_seqs", "num_saves"])
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    initial_slots: tl.tensor,
    saves: tl.tensor,
    num_seqs: tl.tensor,
    num_saves: tl.tensor,
    SEQS: tl.constexpr,
    SAVES: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, first, end = find_tile(query_starts, num_seqs, tl.program_id(0), SEQS, ROWS)
    if first >= end:
        return
    begin, slot = tl.load(query_starts + sequence), tl.load(initial_slots + sequence).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows, exists = first.to(tl.int64) + tl.arange(0, ROWS)[:, None], channels < CHANNELS
    mask, before = (rows < end) & exists, history + slot * DEPTH * CHANNELS + channels
    acc = tl.zeros([ROWS, BLOCK], tl.float32)
    for tap in tl.static_range(DEPTH + 1):
        tapped = rows + (tap - DEPTH)
        inputs = tl.load(x + tapped * CHANNELS + channels, mask & (tapped >= begin), 0)
        is_earlier = tl.where(slot != 0, mask & (tapped < begin), False)
        earlier = tl.load(before + (tapped - begin + DEPTH) * CHANNELS, is_earlier, 0)
        weights = tl.load(taps + tap * CHANNELS + channels, exists, 0)
        acc += (inputs.to(tl.float32) + earlier) * weights
    tl.store(out + rows * CHANNELS + channels, acc * tl.sigmoid(acc), mask)

    # A save may replace the history that was read. Only a sequence's first tile reads that, so it
    # makes all the saves, once all its threads have read.
    if first == begin:
        lags = tl.arange(0, triton.next_power_of_2(DEPTH))[:, None]
        kept = (lags < DEPTH) & exists
        old = tl.load(before + lags * CHANNELS, tl.where(slot != 0, kept, False), 0)
        tl.debug_barrier()
        first_save = saves_before(saves, num_saves, begin, SAVES)
        for save in range(first_save, saves_before(saves, num_saves, end, SAVES)):
            sources = tl.load(saves + 2 * save) + 1 - DEPTH + lags
            is_new = sources >= begin
            new = tl.load(x + sources.to(tl.int64) * CHANNELS + channels, kept & is_new, 0)
            old_lags = tl.broadcast_to(tl.where(is_new, 0, sources - begin + DEPTH), old.shape)
            saved = tl.where(is_new, new.to(tl.float32), tl.gather(old, old_lags, 0))
            target = tl.load(saves + 2 * save + 1).to(tl.int64) * DEPTH + lags
            tl.store(history + target * CHANNELS + channels, saved, kept)
