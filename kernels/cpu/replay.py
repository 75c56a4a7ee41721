"""A recording as a graph: a table of kernel calls that C++ walks."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.cpu.arena import Arena
from vlm_server.kernels.cpu.library import RECORD_WORDS, Library
from vlm_server.kernels.cpu.recording import Recording, Symbol, address_of, word
from vlm_server.kernels.graph import Graph, leaves, map_leaves

FIRST_FIELD = 2  # after the kernel's address and its rows


class NativeGraph(Graph):
    """Inputs are read where they lie, and results are new tensors. All else is in the arena."""

    def __init__(
        self,
        function: Callable[..., Any],
        examples: tuple[Any, ...],
        library: Library,
        arena: Arena,
    ) -> None:
        super().__init__(examples)
        self._library, self._arena = library, arena
        self._recording = recording = Recording(function, examples)  # keeps constants alive
        results = [leaf.buffer for leaf in leaves(recording.results) if leaf is not None]
        outside = [*range(recording.input_count), *results]
        if len(set(outside)) < len(outside):
            raise ValueError("each result of a graph must be a value of its own")
        offsets = arena.place(recording, set(outside))

        self._records = np.zeros((len(recording.calls), RECORD_WORDS), np.int64)
        self._host_calls = []
        pointers = []  # record, column, base (the arena is the last), offset
        for index, (kernel, rows, fields) in enumerate(recording.calls):
            if callable(kernel):
                self._host_calls.append((index, kernel, fields))
            words = [0 if callable(kernel) else library.address(kernel), rows, *map(word, fields)]
            self._records[index, : len(words)] = words
            for column, field in enumerate(fields, FIRST_FIELD):
                if isinstance(field, Symbol):
                    base = -1 if field.buffer in offsets else outside.index(field.buffer)
                    pointers.append((index, column, base, offsets.get(field.buffer, 0)))
        self._pointers = np.array(pointers).T.copy()

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        results = map_leaves(_allocate, self._recording.results)
        tensors = (*flat, *leaves(results), self._arena.memory)
        bases = np.array([address_of(tensor) for tensor in tensors if isinstance(tensor, Tensor)])
        records, columns, base, offset = self._pointers
        self._records[records, columns] = bases[base] + offset

        first = 0
        for index, function, symbols in self._host_calls:
            self._library.replay(self._records[first:index], filled)
            function(*map(_real_rows(filled), symbols, self._records[index, FIRST_FIELD:].tolist()))
            first = index + 1
        self._library.replay(self._records[first:], filled)
        return results


def _allocate(symbol: Symbol | None) -> Tensor | None:
    return None if symbol is None else torch.empty(symbol.shape, dtype=symbol.dtype)


def _real_rows(filled: tuple[int, int]) -> Callable[[Symbol, int], Tensor]:
    def at(symbol: Symbol, address: int) -> Tensor:
        memory = ctypes.c_char * symbol.recording.sizes[symbol.buffer]
        whole = torch.frombuffer(memory.from_address(address), dtype=symbol.dtype)
        return whole.view(symbol.shape)[: math.ceil(symbol.shape[0] * filled[0] / filled[1])]

    return at
