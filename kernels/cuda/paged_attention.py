"""Attention of a ragged batch over KV pages.

A block is some of a sequence's queries for one KV head: those of the query heads that share it,
ordered by token and then by head. It reads only the keys within its rows' bounds, so padding rows,
unused page-table entries and keys behind a window cost no time.

A sequence with more than its share of the step's work has its keys split among several programs,
whose results are merged, as in Flash-Decoding. Each program works the splits out from the step's
lengths, so one CUDA graph suits any mix of long and short sequences.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.batches import PagedBatch
from vlm_server.kernels.cuda.dot import dot
from vlm_server.kernels.cuda.fp8 import widen
from vlm_server.kernels.cuda.softmax import LOG2_E, MIN_SCORE, online_softmax
from vlm_server.kernels.cuda.tiles import locate, max_tiles, pick

# A step's work is cut into about this many programs: several for each multiprocessor. Larger
# blocks take fewer, since their partial results are larger.
DECODE_PROGRAMS, PREFILL_PROGRAMS = 1024, 512
MAX_SPLITS = tl.constexpr(128)
MIN_KEYS_PER_QUERY = tl.constexpr(8)  # so that a split's result is small beside the keys it reads
# Wide heads take fewer queries and keys at a time, to fit a small GPU's shared memory.
QUERY_TILE_BYTES, KEY_TILE_BYTES = 32 << 10, 16 << 10
MERGE_LANES, MERGE_TILE = 16, 4096  # the programs that merge a block, and the values in one load


class Tiling(NamedTuple):
    """The sizes that are fixed for a graph."""

    block_m: int  # the queries in a block
    block_n: int  # the keys in a tile
    block_d: int  # the head's size, padded
    num_blocks: int  # the most blocks for one KV head
    max_partials: int  # the most partial results for one KV head; each split of a block has one


def tiling(queries: Tensor, cache: Tensor, paged: PagedBatch) -> Tiling:
    num_kv_heads, _, head_dim = cache.shape[2:]
    group = queries.shape[1] // head_dim // num_kv_heads
    longest = (paged.max_query_len or len(queries)) * group
    block_d = max(16, triton.next_power_of_2(head_dim))
    head_bytes = block_d * queries.element_size()
    block_m = max(16, min(triton.next_power_of_2(longest), QUERY_TILE_BYTES // head_bytes, 64))
    block_n = max(16, min(KEY_TILE_BYTES // head_bytes, 64))
    num_blocks = max_tiles(len(queries) * group, len(paged.page_table), longest, block_m)
    programs = DECODE_PROGRAMS if longest <= 32 else PREFILL_PROGRAMS
    max_splits = min(
        MAX_SPLITS.value, _context(cache, paged) // (MIN_KEYS_PER_QUERY.value * block_m)
    )
    max_partials = max(1, min(programs // num_kv_heads, num_blocks * max_splits))
    return Tiling(block_m, block_n, block_d, num_blocks, max_partials)


def paged_attention(queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float) -> Tensor:
    """Returns the real rows' results. Those of padding rows are left unwritten."""
    num_seqs, table_width = paged.page_table.shape
    num_kv_heads, page_size, head_dim = cache.shape[2:]
    group = queries.shape[1] // head_dim // num_kv_heads
    block_m, block_n, block_d, num_blocks, max_partials = tiling(queries, cache, paged)

    out = queries.new_empty(queries.shape)
    log_sums = queries.new_empty(max_partials, num_kv_heads, block_m, dtype=torch.float32)
    partials = log_sums.new_empty(*log_sums.shape, head_dim)
    common = paged.query_starts, paged.key_bounds, partials, log_sums, out, num_seqs, max_partials
    sizes = group, num_kv_heads, head_dim, triton.next_power_of_2(num_seqs), block_m, block_d
    attend_only = queries, cache, paged.page_table, scale, table_width, page_size, block_n
    warps = 8 if block_m * block_d * queries.element_size() > 16 << 10 else 4
    # The smallest tile of a wide float32 head leaves no shared memory to load the next one ahead.
    stages = 1 if block_n * block_d * queries.element_size() > KEY_TILE_BYTES else 2
    _attend[((num_blocks + max_partials) * num_kv_heads,)](
        *common, *sizes, *attend_only, num_warps=warps, num_stages=stages
    )
    if max_partials > 1:
        lanes = min((paged.max_query_len or len(queries)) * group, MERGE_LANES)
        _merge[(min(num_blocks, max_partials // 2), num_kv_heads, lanes)](
            *common, *sizes, MERGE_TILE // block_d
        )
    return out


def _context(cache: Tensor, paged: PagedBatch) -> int:
    return paged.page_table.shape[1] * cache.shape[3]


@triton.jit
def _plan(
    query_starts: tl.tensor,
    key_bounds: tl.tensor,
    num_seqs: tl.tensor,
    max_partials: tl.tensor,
    GROUP: tl.constexpr,
    SEQS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """Returns each sequence's first row, end, blocks, splits of a block, and first partial result.

    A block with one split has no partial result. Splits are rounded down, so the other blocks have
    at most `max_partials` in all.
    """
    sequences = tl.arange(0, SEQS)
    begins = tl.load(query_starts + sequences, sequences < num_seqs, 0)
    ends = tl.load(query_starts + sequences + 1, sequences < num_seqs, 0)
    last_row, has_rows = key_bounds + 2 * (ends - 1), ends > begins
    keys = tl.load(last_row + 1, has_rows, 0) - tl.load(last_row, has_rows, 0)
    blocks = tl.cdiv((ends - begins) * GROUP, BLOCK_M)
    keys_per_split = tl.cdiv(tl.sum(blocks.to(tl.int64) * keys), max_partials)
    keys_per_split = tl.maximum(keys_per_split, MIN_KEYS_PER_QUERY * BLOCK_M)
    keys_per_split = tl.minimum(keys_per_split, 1 << 30).to(tl.int32)
    splits = tl.minimum(tl.maximum(keys // keys_per_split, 1), MAX_SPLITS)
    partials = tl.where(splits > 1, blocks * splits, 0)
    return begins, ends, blocks, splits, tl.cumsum(partials, 0) - partials


@triton.jit(do_not_specialize=["num_seqs", "max_partials", "table_width"])
def _attend(
    query_starts: tl.tensor,
    key_bounds: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_seqs: tl.tensor,
    max_partials: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SEQS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    scale: tl.tensor,
    table_width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    begins, ends, blocks, splits, first_partials = _plan(
        query_starts, key_bounds, num_seqs, max_partials, GROUP, SEQS, BLOCK_M
    )
    kv_head = tl.program_id(0) % KV_HEADS
    is_its_sequence, index = locate(blocks * splits, tl.program_id(0) // KV_HEADS)
    num_splits = pick(splits, is_its_sequence)
    if num_splits == 0:
        return
    # A sequence's later blocks see more keys, so they are started first.
    block, split = pick(blocks, is_its_sequence) - 1 - index // num_splits, index % num_splits
    partial = pick(first_partials, is_its_sequence) + block * num_splits + split
    pages = page_table + pick(tl.arange(0, SEQS), is_its_sequence) * table_width

    pairs = block * BLOCK_M + tl.arange(0, BLOCK_M)  # indices of (token, query head) pairs
    rows = pick(begins, is_its_sequence) + pairs // GROUP
    is_real, dims = rows < pick(ends, is_its_sequence), tl.arange(0, BLOCK_D)[None, :]
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    mask = is_real[:, None] & (dims < HEAD_DIM)
    q = tl.load(queries + heads[:, None] * HEAD_DIM + dims, mask, 0)

    key_starts = tl.load(key_bounds + 2 * rows, is_real, table_width * PAGE_SIZE)[:, None]
    key_ends = tl.load(key_bounds + 2 * rows + 1, is_real, 0)[:, None]
    start, end = tl.min(key_starts), tl.max(key_ends)
    num_tiles = tl.cdiv(end - start, BLOCK_N)
    row_max, row_sum = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for tile in range(num_tiles * split // num_splits, num_tiles * (split + 1) // num_splits):
        keys = start + tile * BLOCK_N + tl.arange(0, BLOCK_N)
        page = tl.load(pages + keys // PAGE_SIZE, keys < end, 0)
        slots = (page.to(tl.int64) * 2 * KV_HEADS + kv_head) * PAGE_SIZE + keys % PAGE_SIZE
        cached = cache + slots[:, None] * HEAD_DIM + dims
        present = (keys < end)[:, None] & (dims < HEAD_DIM)
        k = widen(tl.load(cached, present, 0.0), q.dtype)
        v = widen(tl.load(cached + KV_HEADS * PAGE_SIZE * HEAD_DIM, present, 0.0), q.dtype)
        scores = dot(q, tl.trans(k), None) * (LOG2_E * scale)
        visible = (keys[None, :] >= key_starts) & (keys[None, :] < key_ends)
        probs, rescale, row_max, row_sum = online_softmax(scores, visible, row_max, row_sum)
        acc = dot(probs.to(q.dtype), v, acc * rescale)

    row_sum = tl.where(row_sum == 0, 1, row_sum)  # a split may have had no key
    acc /= row_sum[:, None]
    if num_splits == 1:
        tl.store(out + heads[:, None] * HEAD_DIM + dims, acc, mask)
    else:
        indices = (partial * KV_HEADS + kv_head) * BLOCK_M + tl.arange(0, BLOCK_M)
        tl.store(partials + indices[:, None] * HEAD_DIM + dims, acc, mask)
        tl.store(log_sums + indices, row_max + tl.log2(row_sum), is_real)


@triton.jit(do_not_specialize=["num_seqs", "max_partials"])
def _merge(
    query_starts: tl.tensor,
    key_bounds: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_seqs: tl.tensor,
    max_partials: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SEQS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Combines the partial results of a split block, each weighted by its softmax denominator."""
    begins, ends, blocks, splits, first_partials = _plan(
        query_starts, key_bounds, num_seqs, max_partials, GROUP, SEQS, BLOCK_M
    )
    is_its_sequence, block = locate(tl.where(splits > 1, blocks, 0), tl.program_id(0))
    num_splits = pick(splits, is_its_sequence)
    if num_splits == 0:
        return
    kv_head, begin, dims = tl.program_id(1), pick(begins, is_its_sequence), tl.arange(0, BLOCK_D)
    first_partial = pick(first_partials, is_its_sequence) + block * num_splits
    num_pairs = tl.minimum((pick(ends, is_its_sequence) - begin) * GROUP - block * BLOCK_M, BLOCK_M)
    for within in range(tl.program_id(2), num_pairs, tl.num_programs(2)):
        first = (first_partial * KV_HEADS + kv_head) * BLOCK_M + within
        every = tl.arange(0, MAX_SPLITS)
        logs = tl.load(log_sums + first + every * KV_HEADS * BLOCK_M, every < num_splits, MIN_SCORE)
        top = tl.max(logs)
        acc = tl.zeros([SPLITS, BLOCK_D], tl.float32)
        for split in range(0, num_splits, SPLITS):
            some = split + tl.arange(0, SPLITS)[:, None]
            indices, exists = first + some * KV_HEADS * BLOCK_M, some < num_splits
            weights = tl.exp2(tl.load(log_sums + indices, exists, MIN_SCORE) - top)
            inside = exists & (dims[None, :] < HEAD_DIM)
            acc += weights * tl.load(partials + indices * HEAD_DIM + dims[None, :], inside, 0)
        pair = block * BLOCK_M + within
        head = ((begin + pair // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pair % GROUP
        merged = tl.sum(acc, 0) / tl.sum(tl.exp2(logs - top))
        tl.store(out + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)
