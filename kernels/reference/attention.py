"""Attention in blocks of queries, so that no mask grows with the square of a bucket."""

import torch
import torch.nn.functional as F
from torch import Tensor

QUERY_BLOCK = 1024
# A mask cannot hide NaN from a page's next owner, since zero times NaN is NaN. So the cache holds a
# huge finite value in its place, and an output that shows a trace of it becomes NaN again.
NAN_MARK, LEAST_TRACE = 2.0**120, 2.0**40


def storable(keys_and_values: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, 2, heads, head_dim], all finite. An fp8 cache has no room for the mark."""
    most = torch.finfo(dtype).max
    has_nan = keys_and_values.isnan().any(3, keepdim=True).any(1)
    k, v = keys_and_values.nan_to_num().clamp(-most, most).unbind(1)
    return torch.stack([k, v.masked_fill(has_nan, NAN_MARK) if most > NAN_MARK else v], 1)


def with_nan_restored(attended: Tensor) -> Tensor:
    return attended.masked_fill(attended.abs() > LEAST_TRACE, torch.nan)


def paged(queries: Tensor, cache: Tensor, page_table: Tensor, starts: Tensor) -> Tensor:
    sequences, head_dim = page_table.shape[0], cache.shape[-1]
    q = queries.unflatten(0, (sequences, -1)).unflatten(2, (-1, head_dim))
    k, v = gathered(cache, page_table).to(q.dtype)
    ends = starts[:, None] + 1 + torch.arange(q.shape[1], dtype=torch.int32, device=q.device)
    return with_nan_restored(_attend(q.transpose(1, 2), k, v, torch.zeros_like(ends), ends))


def packed(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    """[heads, rows, head_dim] each."""
    return _attend(q[None], k[None], v[None], bounds[None, :, 0], bounds[None, :, 1])


def gathered(cache: Tensor, page_table: Tensor) -> Tensor:
    """Keys and values: [2, sequences, heads, context, head_dim]."""
    return cache[page_table].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)


def _attend(q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor) -> Tensor:
    """[batch, heads, rows, head_dim] each. A query sees the keys from its begin to its end."""
    keys = torch.arange(k.shape[2], dtype=torch.int32, device=k.device)
    blocks = []
    for first in range(0, q.shape[2], QUERY_BLOCK):
        rows = slice(first, first + QUERY_BLOCK)
        visible = (keys >= begins[:, None, rows, None]) & (keys < ends[:, None, rows, None])
        blocks.append(F.scaled_dot_product_attention(q[:, :, rows], k, v, visible, enable_gqa=True))
    return torch.cat(blocks, 2).transpose(1, 2).flatten(2).flatten(0, 1)
