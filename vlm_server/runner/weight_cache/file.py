"""The format of a cache file: the tensors' bytes in whole huge pages, a JSON index and a footer."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_server.kernels.cpu.grouped_packing import PREFETCH_RUN
from vlm_server.kernels.layers import Linear
from vlm_server.kernels.memory import HUGE_PAGE
from vlm_server.runner.weight_cache.pages import load_in_huge_pages

FORMAT_VERSION = 1
FOOTER = struct.Struct("<IQI")  # the format version, the size of the tensors' part, the checksum
ALIGNMENT = PREFETCH_RUN  # the largest that a packer gives a tensor
WORDS_PER_SUM = 512

Layers = Linear | tuple[Linear, ...]


class Entry(NamedTuple):
    """The result of one call of a weight reader."""

    layers: Layers
    sources: list[str]  # the checkpoint's tensors that the call read


class DamagedFile(Exception):
    """A cache file is not as it was written."""


class Contents:
    """Entries, laid out for writing. Their tensors stay in the order in which they were packed."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self._tensors: list[Tensor] = []
        self._end = 0
        index = {call: (self._place(layers), names) for call, (layers, names) in entries.items()}
        self._index = json.dumps(index).encode()
        self._data_size = self._end + -self._end % HUGE_PAGE
        self.size = self._data_size + len(self._index) + FOOTER.size

    def write(self, file: BinaryIO) -> None:
        """Writes one huge page at a time, so that Linux can cache the file in huge pages."""
        sums = []
        for page in self._pages():
            sums.append(_sums(page))
            file.write(page.data)
        checksum = zlib.crc32(b"".join([*sums, self._index]))
        file.write(self._index + FOOTER.pack(FORMAT_VERSION, self._data_size, checksum))

    def _place(self, layers: Layers) -> object:
        if isinstance(layers, Linear):
            return {name: self._place_field(value) for name, value in layers._asdict().items()}
        return [self._place(layer) for layer in layers]

    def _place_field(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        start, self._end = self._end, self._end + value.nbytes + -value.nbytes % ALIGNMENT
        self._tensors.append(value)
        dtype = str(value.dtype).removeprefix("torch.")
        return {"start": start, "bytes": value.nbytes, "dtype": dtype, "shape": value.shape}

    def _pages(self) -> Iterator[NDArray[np.uint8]]:
        page, used = np.zeros(HUGE_PAGE, np.uint8), 0
        for tensor in self._tensors:
            rest = tensor.flatten().view(torch.uint8).numpy()
            while count := min(len(rest), HUGE_PAGE - used):
                page[used : used + count], rest = rest[:count], rest[count:]
                used += count + -count % ALIGNMENT
                if used == HUGE_PAGE:
                    yield page
                    page[:], used = 0, 0
        if used:
            yield page


def read_entries(file: BinaryIO) -> dict[str, Entry]:
    """Loads a file and checks all its bytes. Raises DamagedFile or OSError."""
    footer_start = os.fstat(file.fileno()).st_size - FOOTER.size
    if footer_start < HUGE_PAGE:
        raise DamagedFile("it is cut short")
    footer = os.pread(file.fileno(), FOOTER.size, footer_start)
    version, data_size, checksum = FOOTER.unpack(footer)
    if version != FORMAT_VERSION or data_size % HUGE_PAGE or not 0 < data_size < footer_start:
        raise DamagedFile("its footer is wrong")
    index = os.pread(file.fileno(), footer_start - data_size, data_size)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        data = load_in_huge_pages(file.fileno(), data_size, threads)
        sums = threads.map(_sums, data.numpy().reshape(-1, HUGE_PAGE))
        if zlib.crc32(b"".join([*sums, index])) != checksum:
            raise DamagedFile("its checksum is wrong")
    described = json.loads(index).items()
    return {call: Entry(_layers(layers, data), names) for call, (layers, names) in described}


def _sums(page: NDArray[np.uint8]) -> bytes:
    """Sums each 4 KiB. The checksum covers these sums, since a CRC of all bytes is much slower."""
    return bytes(page.view(np.uint64).reshape(-1, WORDS_PER_SUM).sum(1))


def _layers(described: Any, data: Tensor) -> Any:
    if isinstance(described, list):
        return tuple(_layers(each, data) for each in described)
    return Linear(**{name: _field(value, data) for name, value in described.items()})


def _field(value: Any, data: Tensor) -> Any:
    if not isinstance(value, dict):
        return value
    stored = data.narrow(0, value["start"], value["bytes"])
    return stored.view(getattr(torch, value["dtype"])).view(value["shape"])
