"""Rotates queries and keys, and writes the KV cache. A program takes one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_server.kernels.backend import Norm


def rotate(qkv: Tensor, heads: int, rotations: Tensor) -> Tensor:
    """The first `heads` heads of each row."""
    head_dim = rotations.shape[1]
    out = qkv.new_empty(len(qkv), heads * head_dim)
    _rotate[(len(qkv),)](qkv, rotations, out, qkv.shape[1], heads, head_dim)
    return out


def rotate_and_cache(
    qkv: Tensor, norms: tuple[Norm, Norm] | None, rotations: Tensor, cache: Tensor, slots: Tensor
) -> Tensor:
    kv_heads, page_size, head_dim = cache.shape[2:]
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    out = qkv.new_empty(len(qkv), heads * head_dim)
    scales = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
    sizes = heads, kv_heads, head_dim, page_size, torch.finfo(cache.dtype).max
    _rotate_and_cache[(len(qkv),)](qkv, *scales, rotations, slots, cache, out, *sizes)
    return out


@triton.jit
def _rotate(
    qkv: tl.tensor,
    rotations: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source, target = qkv + row * WIDTH, out + row * HEADS * DIM
    _move_heads(source, None, 0.0, rotations + row * DIM, target, DIM, HEADS, DIM, None)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    eps: tl.tensor,
    rotations: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, turns = tl.load(slots + row).to(tl.int64), rotations + row * DIM
    queries = qkv + row * (HEADS + 2 * KV_HEADS) * DIM
    keys, values = queries + HEADS * DIM, queries + (HEADS + KV_HEADS) * DIM
    cached_keys = cache + (slot // PAGE * 2 * KV_HEADS * PAGE + slot % PAGE) * DIM
    cached_values = cached_keys + KV_HEADS * PAGE * DIM
    _move_heads(queries, query_scales, eps, turns, out + row * HEADS * DIM, DIM, HEADS, DIM, None)
    _move_heads(keys, key_scales, eps, turns, cached_keys, PAGE * DIM, KV_HEADS, DIM, MOST)
    _move_heads(values, None, eps, None, cached_values, PAGE * DIM, KV_HEADS, DIM, MOST)


@triton.jit
def _move_heads(
    source: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    turns: tl.tensor,
    target: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """On the way they are normalised, turned and clamped, as far as each of these is given."""
    HALF: tl.constexpr = DIM // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    within = dims < HALF
    real = (heads < HEADS) & within
    low = tl.load(source + heads * DIM + dims, real, 0).to(tl.float32)
    high = tl.load(source + heads * DIM + HALF + dims, real, 0).to(tl.float32)
    if scales is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        low *= shrink * tl.load(scales + dims, within, 0).to(tl.float32)
        high *= shrink * tl.load(scales + HALF + dims, within, 0).to(tl.float32)
    if turns is not None:
        cos, sin = tl.load(turns + dims, within, 0), tl.load(turns + HALF + dims, within, 0)
        low, high = low * cos - high * sin, high * cos + low * sin
    if MOST is not None:
        low = tl.clamp(low, -MOST, MOST, tl.PropagateNan.ALL)
        high = tl.clamp(high, -MOST, MOST, tl.PropagateNan.ALL)
        if turns is None:  # a mask hides a stale key from the page's next owner, but not a value
            low, high = tl.where(low == low, low, 0), tl.where(high == high, high, 0)
    tl.store(target + heads * STRIDE + dims, low, real)
    tl.store(target + heads * STRIDE + HALF + dims, high, real)
