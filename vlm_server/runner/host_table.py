"""Reads rows of an embedding table from the checkpoint's file, without loading the table."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from vlm_server.families.stored import read_header
from vlm_server.kernels.specs import HostTableSpec
from vlm_server.types.step import Chunk

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class HostTable:
    """A table of which only the rows in use enter the page cache, and none stays in the process.

    It uses pread and not a mapping. A fault in a mapping also maps the cached pages around it, so
    the process would come to hold most of the table.
    """

    def __init__(self, files: Iterable[Path], spec: HostTableSpec) -> None:
        # As in `TensorFiles`, the last of several copies counts.
        tensors = {tensor.name: tensor for file in files for tensor in read_header(file)}
        if not (stored := tensors.get(spec.tensor)):
            raise ValueError(f"the checkpoint has no tensor named {spec.tensor}")
        if stored.shape != (shape := [spec.num_rows, spec.width]):
            raise ValueError(f"{spec.tensor} is {stored.shape}, but the config implies {shape}")
        if stored.dtype not in DTYPES:
            raise ValueError(f"{spec.tensor} is {stored.dtype}: it must not be quantized")
        self.width, self._spec, self._dtype = spec.width, spec, DTYPES[stored.dtype]
        self._start = stored.offset
        self._descriptor = os.open(stored.file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # turns readahead off

    def read(self, chunks: list[Chunk], out: Tensor) -> None:
        """Writes the scaled row of each of the chunks' tokens to the first rows of `out`."""
        indices = [index for chunk in chunks for index in self._row_indices(chunk)]
        if min(indices) < 0 or max(indices) >= self._spec.num_rows:
            raise IndexError(f"a token is outside the {self._spec.num_rows} rows of a table")
        size = self.width * self._dtype.itemsize
        if len(indices) > 1:  # so that the disk fetches the uncached rows side by side
            for index in set(indices):
                offset = self._start + index * size
                os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        stored = torch.empty(len(indices), size, dtype=torch.uint8)
        for index, row in zip(indices, stored.numpy(), strict=True):
            if os.preadv(self._descriptor, [row.data], self._start + index * size) != size:
                raise OSError(f"the file that holds {self._spec.tensor} has been cut short")
        out[: len(indices)].copy_(stored.view(self._dtype)).mul_(self._spec.scale)

    def _row_indices(self, chunk: Chunk) -> list[int]:
        ids = chunk.token_ids.copy()
        for span in chunk.spans:
            rows = slice(max(0, span.offset - chunk.start), span.end - chunk.start)
            ids[rows] = self._spec.placeholder_row
        return list(ids.tolist())
