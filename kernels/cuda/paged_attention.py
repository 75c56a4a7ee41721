"""Attention of a ragged batch over KV pages. Unused page-table entries cost no time.

A program takes one KV head and one block of a sequence's queries. The queries are those of the
query heads that share that KV head, ordered by token and then by head. If there are too few
programs to fill a GPU, the keys are split among more programs and the partial results are merged,
as in Flash-Decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.batches import PagedBatch
from vlm_server.kernels.cuda.softmax import LOG2_E, MIN_SCORE, dot, online_softmax

TARGET_PROGRAMS = 256
MAX_SPLITS = 32
# Wide heads take fewer queries and keys at a time, to fit a small GPU's shared memory.
QUERY_TILE_BYTES, KEY_TILE_BYTES = 32 << 10, 16 << 10


def paged_attention(queries: Tensor, cache: Tensor, paged: PagedBatch, scale: float) -> Tensor:
    (num_seqs, table_width), num_rows = paged.page_table.shape, len(queries)
    num_kv_heads, page_size, head_dim = cache.shape[2:]
    num_heads, query_len = queries.shape[1] // head_dim, paged.max_query_len or num_rows
    group = num_heads // num_kv_heads
    block_d = max(16, triton.next_power_of_2(head_dim))
    head_bytes = block_d * queries.element_size()
    block_m = 16 if query_len * group <= 16 else _tile_rows(QUERY_TILE_BYTES, head_bytes)
    block_n = _tile_rows(KEY_TILE_BYTES, head_bytes)
    blocks_per_seq = triton.cdiv(query_len * group, block_m)
    # Each sequence may end in a partly filled block. Programs beyond the real blocks do nothing.
    most_blocks = (num_rows * group + num_seqs * (block_m - 1)) // block_m
    num_blocks = min(num_seqs * blocks_per_seq, most_blocks)
    # The number of key splits is fixed for a graph. It is chosen for a batch in which all rows are
    # real and every sequence has `query_len` rows.
    usual_blocks = min(num_blocks, triton.cdiv(num_rows, query_len) * blocks_per_seq)
    num_splits = min(
        triton.next_power_of_2(triton.cdiv(TARGET_PROGRAMS, usual_blocks * num_kv_heads)),
        triton.next_power_of_2(triton.cdiv(table_width * page_size, block_n)),
        MAX_SPLITS,
    )
    is_block_per_seq = blocks_per_seq == 1 and num_blocks == num_seqs
    search_width = 0 if is_block_per_seq else triton.next_power_of_2(num_seqs)

    out = partials = queries.new_empty(queries.shape)
    log_sums = None
    if num_splits > 1:
        log_sums = queries.new_empty(num_rows * num_heads, num_splits, dtype=torch.float32)
        partials = log_sums.new_empty(*log_sums.shape, head_dim)
    batch = paged.page_table, paged.query_starts, paged.key_bounds
    tensors = queries, cache, *batch, partials, log_sums
    sizes = num_seqs, table_width, group, num_kv_heads, head_dim, page_size
    tiles = search_width, block_m, block_n, block_d
    _attend[(num_blocks, num_kv_heads, num_splits)](*tensors, scale, *sizes, *tiles, num_stages=2)
    if num_splits > 1:
        _merge[(len(partials),)](partials, log_sums, out, num_splits, head_dim, block_d)
    return out


def _tile_rows(tile_bytes: int, head_bytes: int) -> int:
    return min(max(tile_bytes // head_bytes, 16), 64)


@triton.jit(do_not_specialize=["num_seqs", "table_width"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    query_starts: tl.tensor,
    key_bounds: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    num_seqs: tl.tensor,
    table_width: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SEARCH_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    kv_head, split, num_splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence, block = tl.program_id(0), 0
    if SEARCH_WIDTH:
        sequence, block = _find_block(query_starts, num_seqs, GROUP, SEARCH_WIDTH, BLOCK_M)
    pairs = block * BLOCK_M + tl.arange(0, BLOCK_M)  # indices of (token, query head) pairs
    rows = tl.load(query_starts + sequence) + pairs // GROUP
    is_real, dims = rows < tl.load(query_starts + sequence + 1), tl.arange(0, BLOCK_D)[None, :]
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    mask = is_real[:, None] & (dims < HEAD_DIM)
    q = tl.load(queries + heads[:, None] * HEAD_DIM + dims, mask, 0)

    key_starts = tl.load(key_bounds + 2 * rows, is_real, table_width * PAGE_SIZE)[:, None]
    key_ends = tl.load(key_bounds + 2 * rows + 1, is_real, 0)[:, None]
    end = tl.max(key_ends)
    start = tl.minimum(tl.min(key_starts), end)
    split_len = tl.cdiv(end - start, num_splits * BLOCK_N) * BLOCK_N
    split_start = start + split * split_len
    row_max, row_sum = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for first in range(split_start, tl.minimum(split_start + split_len, end), BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        page = tl.load(page_table + sequence * table_width + keys // PAGE_SIZE, keys < end, 0)
        slots = (page.to(tl.int64) * 2 * KV_HEADS + kv_head) * PAGE_SIZE + keys % PAGE_SIZE
        cached = cache + slots[:, None] * HEAD_DIM + dims
        present = (keys < end)[:, None] & (dims < HEAD_DIM)
        k = tl.load(cached, present, 0.0).to(q.dtype)
        v = tl.load(cached + KV_HEADS * PAGE_SIZE * HEAD_DIM, present, 0.0).to(q.dtype)
        scores = dot(q, tl.trans(k), None) * (LOG2_E * scale)
        visible = (keys[None, :] >= key_starts) & (keys[None, :] < key_ends)
        probs, rescale, row_max, row_sum = online_softmax(scores, visible, row_max, row_sum)
        acc = dot(probs.to(q.dtype), v, acc * rescale)

    row_sum = tl.where(row_sum == 0, 1, row_sum)  # a split may have had no key
    indices = heads * num_splits + split
    tl.store(partials + indices[:, None] * HEAD_DIM + dims, acc / row_sum[:, None], mask)
    if log_sums is not None:
        tl.store(log_sums + indices, row_max + tl.log2(row_sum), is_real)


@triton.jit
def _find_block(
    query_starts: tl.tensor,
    num_seqs: tl.tensor,
    GROUP: tl.constexpr,
    SEARCH_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """Returns this program's sequence, and the index of its block within that sequence.

    A surplus program gets a block beyond the end of the last sequence, which has no real row.
    """
    # Later blocks see more keys, so they are started first.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    others = tl.arange(0, SEARCH_WIDTH)
    has_next = others < num_seqs - 1
    ends = tl.load(query_starts + others + 1, has_next, 0)
    counts = tl.cdiv((ends - tl.load(query_starts + others, has_next, 0)) * GROUP, BLOCK_M)
    is_earlier = has_next & (tl.cumsum(counts, 0) <= index)
    return tl.sum(is_earlier.to(tl.int32)), index - tl.sum(tl.where(is_earlier, counts, 0))


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Combines one head's partial results, each weighted by its softmax denominator."""
    head, dims = tl.program_id(0), tl.arange(0, BLOCK_D)
    indices = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + indices)
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(partials + indices[:, None] * HEAD_DIM + dims[None, :], dims < HEAD_DIM, 0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)
