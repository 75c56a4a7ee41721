"""Replays a recording as a graph: a table of kernel calls that C++ runs without Python."""

import ctypes
import math
import time
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.cpu.arena import Arena
from vlm_server.kernels.cpu.balance import Op, TaskRecorder
from vlm_server.kernels.cpu.library import RECORD_WORDS, Library
from vlm_server.kernels.cpu.recording import Call, Recording, Symbol, address_of, encode_field
from vlm_server.kernels.graph import BoundGraph, Graph, Resumable, leaves, map_leaves
from vlm_server.kernels.memory import HUGE_PAGE, huge_page_buffer
from vlm_server.kernels.specs import MAX_ROWS_PER_PART

FIRST_FIELD = 2  # a record starts with the kernel's address and its number of rows
# Rows between pauses in a resumable graph's costliest op; cheaper ops run more rows per part.
# More threads take more rows in the same time, up to a limit on the parts' scratch memory.
ROWS_PER_PART_AND_THREAD, MIN_ROWS_PER_PART = 256, 512


class OpTimings(NamedTuple):
    calls: list[Call]
    row_fraction: float  # the fraction of each call's rows that was computed
    times: Sequence[int]  # before each call and after the last, in nanoseconds since 1970


class NativeGraph(Graph):
    """A recorded graph. It reads inputs in place, and keeps intermediate values in the arena."""

    def __init__(
        self,
        function: Callable[..., Any],
        examples: tuple[Any, ...],
        library: Library,
        arena: Arena,
    ) -> None:
        super().__init__(examples)
        self._function, self._library, self._arena = function, library, arena
        self._other_formats: list[NativeGraph] = []  # for weights that were packed in other formats
        self._recording = recording = Recording(function, examples)  # keeps constants alive
        results = [leaf.buffer for leaf in leaves(recording.results) if leaf is not None]
        external = [*range(recording.input_count), *results]
        if len(set(external)) < len(external):
            raise ValueError("each result of a graph must be a value of its own")
        offsets = arena.place(recording, set(external))

        self._records = np.zeros((len(recording.calls), RECORD_WORDS), np.int64)
        self._address = self._records.ctypes.data
        self._host_calls: dict[int, Callable[..., None]] = {}
        # Where each buffer's address goes: (record, column, buffer or -1 for the arena, offset).
        pointers = []
        for index, (kernel, rows, fields, *_) in enumerate(recording.calls):
            if callable(kernel):
                self._host_calls[index] = kernel
            address = 0 if callable(kernel) else library.address(kernel)
            words = [address, rows, *map(encode_field, fields)]
            self._records[index, : len(words)] = words
            for column, field in enumerate(fields, FIRST_FIELD):
                if isinstance(field, Symbol):
                    base = -1 if field.buffer in offsets else external.index(field.buffer)
                    pointers.append((index, column, base, offsets.get(field.buffer, 0)))
        self._pointers = np.array(pointers).T.copy()

    def __call__(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Any:
        return Graph.__call__(self._graph_for(inputs), *inputs, filled=filled)

    def prepare_for(self, *inputs: Any) -> None:
        """Records another graph if these weights are packed in a format not yet recorded.

        The blocks of one vision encoder share a graph, but may be packed in different formats.
        """
        if not self._graph_for(inputs).accepts(inputs):
            self._other_formats.append(
                NativeGraph(self._function, inputs, self._library, self._arena)
            )

    def bind(self, *inputs: Any) -> BoundGraph:
        """Returns a function that replays the graph on these inputs, into the same results.

        Addresses are bound at the first call, when the arena has its final size. After that, the
        graph must not be called in any other way. The results live as long as the function, so they
        do not borrow the arena's reusable buffers.
        """
        bind = cache(
            lambda: self._bind(self._checked(inputs), self._arena.memory, huge_page_buffer)
        )

        def run(filled: tuple[int, int]) -> Any:
            results = bind()
            self._replay(filled)
            return results

        return run

    def run_resumable(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Resumable[Any]:
        return self._graph_for(inputs)._run_in_parts(inputs, filled)

    def _graph_for(self, inputs: tuple[Any, ...]) -> "NativeGraph":
        return next((other for other in self._other_formats if other.accepts(inputs)), self)

    def _run_in_parts(self, inputs: tuple[Any, ...], filled: tuple[int, int]) -> Resumable[Any]:
        results = self._bind(
            self._checked(inputs), self._arena.resumable_memory, self._arena.borrow
        )
        calls, done = self._recording.calls, 0.0
        total = sum(call.rows * call.cost for call in calls) or 1
        # Parts are sized relative to the costliest op other than attention. Attention's cost per
        # row grows with the bucket, so including it would make an MLP's parts, and their scratch
        # memory, grow with the bucket too.
        heaviest = max([1, *(call.cost for call in calls if call.kernel != "packed_attention")])
        for index, call in enumerate(calls):
            if index in self._host_calls:
                self._call_host(index, filled)
                continue
            rows, part_rows = call.rows * filled[0] / filled[1], self._rows_per_part(call, filled)
            parts = math.ceil(rows / part_rows * min(max(call.cost, 1) / heaviest, 1))
            for part in range(parts):
                self._replay_records(index, index + 1, filled, (part, parts))
                done += call.rows * call.cost / parts
                yield done / total
        return results

    def _rows_per_part(self, call: Call, filled: tuple[int, int]) -> int:
        recorder = self._library.task_recorder
        threads = (
            recorder.threads_for(self._op(call, filled)) if recorder else self._library.threads
        )
        return min(max(ROWS_PER_PART_AND_THREAD * threads, MIN_ROWS_PER_PART), MAX_ROWS_PER_PART)

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        results = self._bind(flat, self._arena.memory, self._arena.borrow)
        self._replay(filled)
        return results

    def _replay(self, filled: tuple[int, int]) -> None:
        first = 0
        for index in self._host_calls:
            self._replay_records(first, index, filled)
            self._call_host(index, filled)
            first = index + 1
        self._replay_records(first, len(self._records), filled)

    def _replay_records(
        self, first: int, end: int, filled: tuple[int, int], part: tuple[int, int] = (0, 1)
    ) -> None:
        arguments = self._address + first * 8 * RECORD_WORDS, end - first, filled, part
        if (timings := self._library.timings) is None:
            self._library.replay(*arguments)
            return
        row_fraction = filled[0] / filled[1] / part[1]
        if recorder := self._library.task_recorder:
            for index in range(first, end):
                span = self._record_tasks(recorder, index, filled, part)
                timings.append(OpTimings([self._recording.calls[index]], row_fraction, span))
            return
        times = array("q", bytes(8 * (end - first + 1)))
        self._library.replay(*arguments, times.buffer_info()[0])
        timings.append(OpTimings(self._recording.calls[first:end], row_fraction, times))

    def _record_tasks(
        self, recorder: TaskRecorder, index: int, filled: tuple[int, int], part: tuple[int, int]
    ) -> Sequence[int]:
        """Runs one call and records its tasks. Returns the times before and after it."""
        op, times = self._op(self._recording.calls[index], filled), array("q", [0, 0])
        record, threads = self._address + index * 8 * RECORD_WORDS, recorder.threads_for(op)
        log = self._library.log_tasks(record, threads, filled, part, times.buffer_info()[0])
        recorder.add(op, part, log, times[1] - times[0])
        return times

    def _op(self, call: Call, filled: tuple[int, int]) -> Op:
        function = self._function.func if isinstance(self._function, partial) else self._function
        rows = math.ceil(call.rows * filled[0] / filled[1])
        return Op(function.__name__, str(call.kernel), rows, call.weight_bytes)

    def _bind(self, flat: list[Any], arena: Tensor, allocate_large: Callable[[int], Tensor]) -> Any:
        """Allocates the results, and writes the addresses of all buffers into the records."""
        results = map_leaves(partial(_allocate, allocate_large), self._recording.results)
        tensors = (*flat, *leaves(results), arena)
        bases = np.array([address_of(tensor) for tensor in tensors if isinstance(tensor, Tensor)])
        records, columns, base, offset = self._pointers
        self._records[records, columns] = bases[base] + offset
        return results

    def _call_host(self, index: int, filled: tuple[int, int]) -> None:
        symbols, addresses = self._recording.calls[index].fields, self._records[index, FIRST_FIELD:]
        began = time.time_ns()
        self._host_calls[index](*map(_real_rows(filled), symbols, addresses.tolist()))
        if (timings := self._library.timings) is not None:
            call = self._recording.calls[index]
            timings.append(OpTimings([call], filled[0] / filled[1], (began, time.time_ns())))


def _allocate(allocate_large: Callable[[int], Tensor], symbol: Symbol | None) -> Tensor | None:
    if symbol is None:
        return None
    if (size := symbol.recording.sizes[symbol.buffer]) < HUGE_PAGE:
        return torch.empty(symbol.shape, dtype=symbol.dtype)
    return allocate_large(size).view(symbol.dtype).view(symbol.shape)


def _real_rows(filled: tuple[int, int]) -> Callable[[Symbol, int], Tensor]:
    """Returns a function that views a symbol's memory as a tensor, without its padding rows."""

    def at(symbol: Symbol, address: int) -> Tensor:
        memory = ctypes.c_char * symbol.recording.sizes[symbol.buffer]
        buffer = torch.frombuffer(memory.from_address(address), dtype=symbol.dtype)
        return buffer.view(symbol.shape)[: math.ceil(symbol.shape[0] * filled[0] / filled[1])]

    return at
