"""Attention within segments of rows, for the vision encoder.

A Triton tile's width must be a power of two. To limit padding, a head is split into two tiles:
a head size of 72 takes tiles of 64 and 16, instead of one of 128.
"""

import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.cuda.dot import dot
from vlm_server.kernels.cuda.softmax import LOG2_E, MIN_SCORE, online_softmax

MIN_TILE = 16
# By the bytes of a value: the widest head whose large tiles fit a small GPU's shared memory.
MAX_DIM_OF_LARGE_TILES = {2: 128, 4: 32}


def packed_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, bounds: Tensor) -> Tensor:
    """Attends within `bounds`. `q`, `k` and `v` are [rows, heads * head_dim], at any row stride."""
    out, dim = q.new_empty(q.shape), q.shape[1] // heads
    main = max(MIN_TILE, triton.next_power_of_2(dim + 1) // 2)
    rest = max(MIN_TILE, triton.next_power_of_2(dim - main)) if dim > main else 0
    rows, keys, warps = (128, 64, 8) if dim <= MAX_DIM_OF_LARGE_TILES[q.itemsize] else (32, 32, 4)
    sizes = len(q), q.stride(0), v.stride(0), dim, main, rest, rows, keys
    _attend[(triton.cdiv(len(q), rows), heads)](q, k, v, bounds, out, *sizes, num_warps=warps)
    return out


@triton.jit(do_not_specialize=["count"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    rows, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DIM
    begins = tl.load(bounds + 2 * rows, rows < count, count)[:, None]
    ends = tl.load(bounds + 2 * rows + 1, rows < count, 0)[:, None]
    end = tl.max(ends)
    q = _load_tile(queries + head, rows, count, STRIDE, DIM, 0, MAIN)
    acc = tl.zeros([ROWS, MAIN], tl.float32)
    if REST:
        q_rest = _load_tile(queries + head, rows, count, STRIDE, DIM, MAIN, REST)
        rest_acc = tl.zeros([ROWS, REST], tl.float32)
    row_max, row_sum = tl.full([ROWS], MIN_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(tl.min(begins), end, KEYS):
        key_rows = first + tl.arange(0, KEYS)
        scores = dot(
            q, tl.trans(_load_tile(keys + head, key_rows, end, STRIDE, DIM, 0, MAIN)), None
        )
        if REST:
            k_rest = _load_tile(keys + head, key_rows, end, STRIDE, DIM, MAIN, REST)
            scores = dot(q_rest, tl.trans(k_rest), scores)
        visible = (key_rows[None, :] >= begins) & (key_rows[None, :] < ends)
        probs, rescale, row_max, row_sum = online_softmax(
            scores * (LOG2_E * DIM**-0.5), visible, row_max, row_sum
        )
        v = _load_tile(values + head, key_rows, end, VALUE_STRIDE, DIM, 0, MAIN)
        acc = dot(probs.to(q.dtype), v, acc * rescale)
        if REST:
            v_rest = _load_tile(values + head, key_rows, end, VALUE_STRIDE, DIM, MAIN, REST)
            rest_acc = dot(probs.to(q.dtype), v_rest, rest_acc * rescale)

    target, is_real = out + rows[:, None] * tl.num_programs(1) * DIM + head, (rows < count)[:, None]
    inv_sum = 1 / tl.where(row_sum == 0, 1, row_sum)[:, None]
    dims = tl.arange(0, MAIN)[None, :]
    tl.store(target + dims, acc * inv_sum, is_real & (dims < DIM))
    if REST:
        rest_dims = MAIN + tl.arange(0, REST)[None, :]
        tl.store(target + rest_dims, rest_acc * inv_sum, is_real & (rest_dims < DIM))


@triton.jit
def _load_tile(
    head: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    dims = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(head + rows[:, None] * STRIDE + dims, (rows[:, None] < end) & (dims < DIM), 0)
