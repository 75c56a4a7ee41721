"""Brings a file into huge pages, because decoding is slower from ordinary ones.

A mapping copies nothing and is shared between servers, but only some kernels and file systems give
it huge pages. Elsewhere the file is read into transparent huge pages. A machine with several NUMA
nodes always reads it, because the page cache may hold it on another node than the rank's.
"""

import errno
import mmap
import os
from concurrent.futures import Executor
from pathlib import Path

import torch
from torch import Tensor

from vlm_server.kernels.memory import HUGE_PAGE, huge_page_buffer
from vlm_server.settings import topology

MADV_POPULATE_READ = 22  # since Linux 5.14; it reports a failing disk as an error, not as SIGBUS
MIN_HUGE_FRACTION = 0.95


def load_in_huge_pages(descriptor: int, size: int, threads: Executor) -> Tensor:
    """Returns a file's first `size` bytes, which must be whole huge pages."""
    mapped = None if topology.has_several_nodes() else _map(descriptor, size)
    return _read(descriptor, size, threads) if mapped is None else mapped


def _map(descriptor: int, size: int) -> Tensor | None:
    """Maps the file, or returns None if the mapping does not get huge pages."""
    try:
        before = _huge_file_bytes()
        mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
        mapping.madvise(mmap.MADV_HUGEPAGE)
        for length in HUGE_PAGE, size:  # the first page alone rules out most systems
            mapping.madvise(MADV_POPULATE_READ, 0, length)
            if _huge_file_bytes() - before < MIN_HUGE_FRACTION * length:
                return None
    except OSError:
        return None
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _huge_file_bytes() -> int:
    """Returns how many bytes of files this process has mapped in huge pages."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("FilePmdMapped:"))


def _read(descriptor: int, size: int, threads: Executor) -> Tensor:
    buffer = huge_page_buffer(size)
    memory = buffer.numpy().data

    def read_page(start: int) -> int:
        return os.preadv(descriptor, [memory[start : start + HUGE_PAGE]], start)

    if sum(threads.map(read_page, range(0, size, HUGE_PAGE))) != size:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    return buffer
