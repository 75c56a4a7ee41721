"""LoRA as two dense products for all adapters together. A mask keeps each row's own adapter."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.layers import Lora, LowRank


def pack(
    updates: Sequence[LowRank],
    row_adapters: Tensor,
    dtype: torch.dtype,
    place: Callable[[Tensor], Tensor],
) -> Lora:
    """Concatenates the adapters. The table has the adapter's number for each row of `a`."""
    a, b = torch.cat([each.a for each in updates]), torch.cat([each.b for each in updates], 1)
    owners = [number for number, each in enumerate(updates, 1) for _ in each.a]
    table = torch.tensor(owners, dtype=torch.int32)
    return Lora(row_adapters, place(a.to(dtype)), place(b.to(dtype)), place(table))


def update(x: Tensor, lora: Lora) -> Tensor:
    """Returns what each row's adapter adds to the layer's result."""
    assert lora.b is not None
    is_own = lora.row_adapters[: len(x), None] == lora.table
    return F.linear(torch.where(is_own, F.linear(x, lora.a), 0), lora.b)
