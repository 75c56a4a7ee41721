"""Attention in blocks of queries, so that no mask grows with the square of a bucket."""

import torch
import torch.nn.functional as F
from torch import Tensor

QUERY_BLOCK = 1024


def paged(queries: Tensor, cache: Tensor, page_table: Tensor, starts: Tensor) -> Tensor:
    sequences, head_dim = page_table.shape[0], cache.shape[-1]
    q = queries.unflatten(0, (sequences, -1)).unflatten(2, (-1, head_dim))
    k, v = gathered(cache, page_table).to(q.dtype)
    ends = starts[:, None] + 1 + torch.arange(q.shape[1], dtype=torch.int32, device=q.device)
    return _attend(q.transpose(1, 2), k, v, torch.zeros_like(ends), ends)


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
