"""Causal attention over KV pages. It reads true lengths, so a long page table costs nothing.

A program takes one KV head, and as rows the query heads that share it, token after token. Where
that makes too few programs to fill a GPU, the keys are split among more, and the parts merged.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.cuda.softmax import LOG2_E, MIN_SCORE, dot, online_softmax

ENOUGH_PROGRAMS = 256
MOST_SPLITS = 32


def paged_attention(queries: Tensor, cache: Tensor, page_table: Tensor, starts: Tensor) -> Tensor:
    (sequences, pages), (kv_heads, page_size, dim) = page_table.shape, cache.shape[2:]
    tokens, heads = len(queries) // sequences, queries.shape[1] // dim
    pairs, span = tokens * heads // kv_heads, max(16, triton.next_power_of_2(dim))
    rows = 16 if pairs <= 16 else 64
    keys = 64 if span * queries.element_size() <= 256 else 32  # to fit a small GPU's shared memory
    blocks = sequences * triton.cdiv(pairs, rows)
    splits = triton.next_power_of_2(triton.cdiv(ENOUGH_PROGRAMS, blocks * kv_heads))
    splits = min(splits, MOST_SPLITS, triton.next_power_of_2(triton.cdiv(pages * page_size, keys)))

    out = parts = queries.new_empty(queries.shape)
    weights = None
    if splits > 1:
        weights = queries.new_empty(len(queries) * heads, splits, dtype=torch.float32)
        parts = weights.new_empty(*weights.shape, dim)
    tensors = queries, cache, page_table, starts, parts, weights
    sizes = tokens, pages, heads // kv_heads, kv_heads, dim, page_size, rows, keys, span
    _attend[(blocks, kv_heads, splits)](*tensors, *sizes, num_stages=2)
    if splits > 1:
        _merge[(len(parts),)](parts, weights, out, splits, dim, span)
    return out


@triton.jit(do_not_specialize=["tokens", "pages"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    starts: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    blocks = tl.cdiv(tokens * GROUP, ROWS)
    block = blocks - 1 - tl.program_id(0) % blocks  # the longest start first
    sequence, pairs = tl.program_id(0) // blocks, block * ROWS + tl.arange(0, ROWS)
    token, dims = pairs // GROUP, tl.arange(0, SPAN)[None, :]
    places = ((sequence * tokens + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    real = (token < tokens)[:, None] & (dims < DIM)
    q = tl.load(queries + places[:, None] * DIM + dims, real, 0)

    start = tl.load(starts + sequence)
    end = tl.minimum(start + tl.minimum(tl.cdiv((block + 1) * ROWS, GROUP), tokens), pages * PAGE)
    share = tl.cdiv(end, splits * KEYS) * KEYS
    row_max, row_sum = tl.full([ROWS], MIN_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, SPAN], tl.float32)
    for first in range(split * share, tl.minimum((split + 1) * share, end), KEYS):
        keys = first + tl.arange(0, KEYS)
        page = tl.load(page_table + sequence * pages + keys // PAGE, keys < end, 0).to(tl.int64)
        cached = (
            cache + ((page * 2 * KV_HEADS + kv_head) * PAGE + keys % PAGE)[:, None] * DIM + dims
        )
        present = (keys < end)[:, None] & (dims < DIM)
        k = tl.load(cached, present, 0.0).to(q.dtype)
        v = tl.load(cached + KV_HEADS * PAGE * DIM, present, 0.0).to(q.dtype)
        scores = dot(q, tl.trans(k), None) * (LOG2_E * DIM**-0.5)
        probs, rescale, row_max, row_sum = online_softmax(
            scores, keys[None, :] <= start + token[:, None], row_max, row_sum
        )
        acc = dot(probs.to(q.dtype), v, acc * rescale)

    row_sum = tl.where(row_sum == 0, 1, row_sum)  # a split may have had no key
    places = places * splits + split
    tl.store(parts + places[:, None] * DIM + dims, acc / row_sum[:, None], real)
    if weights is not None:
        tl.store(weights + places, row_max + tl.log2(row_sum), token < tokens)


@triton.jit
def _merge(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0), tl.arange(0, SPAN)
    places = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(weights + places)
    probs = tl.exp2(logs - tl.max(logs))
    values = tl.load(parts + places[:, None] * DIM + dims[None, :], dims[None, :] < DIM, 0)
    tl.store(
        out + head * DIM + dims, tl.sum(values * probs[:, None], 0) / tl.sum(probs), dims < DIM
    )
