"""Allocates zeroed host memory with mmap, so that it takes no RAM until it is written."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def lazy_zeros(*shape: int, dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(OSError):  # Linux may be built without transparent huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % HUGE_PAGE
    return raw[start : start + size].view(dtype).view(shape)


def huge_page_buffer(size: int) -> Tensor:
    return lazy_zeros(size, dtype=torch.uint8, huge_pages=True)
