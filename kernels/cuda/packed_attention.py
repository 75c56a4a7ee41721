"""Attention within runs of rows, for the vision tower.

Tiles are powers of two wide. A head of 72 is taken as 64 and 16, and not as 128.
"""

import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.cuda.softmax import LOG2_E, NO_SCORE, product, weigh

NARROWEST_TILE = 16


def packed_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, bounds: Tensor) -> Tensor:
    """Each is [rows, heads * head_dim], with any stride between rows."""
    out, dim = q.new_empty(q.shape), q.shape[1] // heads
    main = max(NARROWEST_TILE, triton.next_power_of_2(dim + 1) // 2)
    rest = max(NARROWEST_TILE, triton.next_power_of_2(dim - main)) if dim > main else 0
    rows, keys, warps = (128, 64, 8) if dim * q.element_size() <= 256 else (32, 32, 4)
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
    q = _tile(queries + head, rows, count, STRIDE, DIM, 0, MAIN)
    sums = tl.zeros([ROWS, MAIN], tl.float32)
    if REST:
        q_rest = _tile(queries + head, rows, count, STRIDE, DIM, MAIN, REST)
        rest_sums = tl.zeros([ROWS, REST], tl.float32)
    best, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(tl.min(begins), end, KEYS):
        others = first + tl.arange(0, KEYS)
        scores = product(q, tl.trans(_tile(keys + head, others, end, STRIDE, DIM, 0, MAIN)), None)
        if REST:
            k_rest = _tile(keys + head, others, end, STRIDE, DIM, MAIN, REST)
            scores = product(q_rest, tl.trans(k_rest), scores)
        visible = (others[None, :] >= begins) & (others[None, :] < ends)
        odds, fade, best, total = weigh(scores * (LOG2_E * DIM**-0.5), visible, best, total)
        v = _tile(values + head, others, end, VALUE_STRIDE, DIM, 0, MAIN)
        sums = product(odds.to(q.dtype), v, sums * fade)
        if REST:
            v_rest = _tile(values + head, others, end, VALUE_STRIDE, DIM, MAIN, REST)
            rest_sums = product(odds.to(q.dtype), v_rest, rest_sums * fade)

    own, real = out + rows[:, None] * tl.num_programs(1) * DIM + head, (rows < count)[:, None]
    share = 1 / tl.where(total == 0, 1, total)[:, None]
    dims = tl.arange(0, MAIN)[None, :]
    tl.store(own + dims, sums * share, real & (dims < DIM))
    if REST:
        rest_dims = MAIN + tl.arange(0, REST)[None, :]
        tl.store(own + rest_dims, rest_sums * share, real & (rest_dims < DIM))


@triton.jit
def _tile(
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
