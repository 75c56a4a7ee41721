"""Loads the compiled kernels for one instruction set."""

import ctypes
import importlib.util
import weakref
from ctypes import c_bool, c_long, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_server.kernels.cpu import features
from vlm_server.kernels.cpu.balance import TaskRecorder
from vlm_server.kernels.cpu.digest import source_digest
from vlm_server.kernels.cpu.tuning import Processor, Tuning, choose_tuning
from vlm_server.kernels.quantization import GROUP_SIZE

AVX2 = ("avx2", "fma3", "f16c")
AVX512 = (*AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
VNNI = (*AVX512, "avx512_vnni")
FEATURES_BY_VARIANT = {
    "amx": (*VNNI, "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"),
    "avx512_bf16": (*VNNI, "avx512_bf16"),
    "avx512_vnni": VNNI,
    "avx512": AVX512,
    "avx2": AVX2,
    "neon_bf16": ("dot", "bf16", "i8mm"),
    "neon": ("dot",),
}
AMX_REQUEST = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
RECORD_WORDS = 80  # as in native/library.cpp
OUT_OF_MEMORY = "no memory is left for the kernels' scratch space"
SOURCES = Path(__file__).resolve().parent / "native"  # absent in an installed wheel


def runnable_variants() -> list[str]:
    """Lists the variants that are built and that this processor can run, fastest first."""
    has = features.of_this_processor()
    found = [
        variant
        for variant, needed in FEATURES_BY_VARIANT.items()
        if all(map(has.get, needed)) and _path(variant) and (variant != "amx" or _may_use_amx())
    ]
    # On processors with AMX, and on Apple's, the vector BF16 instructions are slower than float32.
    has_slow_bf16 = bool(has.get("amx_bf16") or has.get("apple"))
    return sorted(found, key=lambda variant: has_slow_bf16 and variant.endswith("_bf16"))


class Library:
    """One variant's shared library and its thread pool. Only one replay may run at a time."""

    def __init__(self, variant: str, threads: int, tuning: Tuning | None = None) -> None:
        self._native = native = ctypes.CDLL(path := _path(variant))
        _refuse_stale(native, path)
        native.create_context.restype = c_void_p
        native.replay.argtypes = c_void_p, c_void_p, *[c_long] * 5
        native.timed_replay.argtypes = *native.replay.argtypes, c_void_p
        native.replay.restype = native.timed_replay.restype = c_bool
        native.log_tasks.argtypes = *native.timed_replay.argtypes, ctypes.POINTER(c_long)
        native.log_tasks.restype = c_void_p
        native.measure_reading.restype = native.measure_arithmetic.restype = c_long
        self.timings: list[Any] | None = None  # collects OpTimings while a profiler is active
        self.task_recorder: TaskRecorder | None = None  # set if that profiler records tasks
        self.threads = threads
        self.lanes: int = native.lanes()
        self.interleave: int = native.interleave()  # see native/layout.h
        self.has_w16a16, self.has_w8a8 = bool(native.has_w16a16()), bool(native.has_w8a8())
        self.has_int8_scores = bool(native.has_int8_scores())
        self.signed_bytes = bool(native.signed_bytes())  # see native/vector.h
        self.adjacent_int8_terms: int = native.adjacent_int8_terms()  # see native/layout.h
        self.grouped_a8_bits: int = native.grouped_a8_bits()
        self.has_grouped_a16 = bool(native.has_grouped_a16())
        vendor = ctypes.create_string_buffer(16)
        family = native.identify_processor(vendor)
        self.processor = Processor(vendor.value.decode(errors="replace"), family)
        self.tuning = tuning or choose_tuning(variant, self.processor, threads)
        switches = (c_bool * len(self.tuning))(*self.tuning)
        self._context = c_void_p(native.create_context(c_long(threads), switches))
        weakref.finalize(self, native.destroy_context, self._context)

    def address(self, kernel: str) -> int:
        return ctypes.cast(self._native[f"kernel_{kernel}"], c_void_p).value or 0

    def replay(
        self,
        records: int,
        count: int,
        filled: tuple[int, int],
        part: tuple[int, int],
        times: int = 0,
    ) -> None:
        """Runs `count` recorded kernel calls, starting at the address `records`.

        `filled` is (real rows, bucket size), and `part` is (index, number of parts). A nonzero
        `times` is the address of `count + 1` timestamps to fill.
        """
        if not (0 < filled[0] <= filled[1] and 0 <= part[0] < part[1]):
            raise IndexError(f"rows {filled} or part {part} are outside the graph")
        inputs = self._context, records, count, *filled, *part
        if not (
            self._native.timed_replay(*inputs, times) if times else self._native.replay(*inputs)
        ):
            raise MemoryError(OUT_OF_MEMORY)

    def log_tasks(
        self, record: int, threads: int, filled: tuple[int, int], part: tuple[int, int], times: int
    ) -> NDArray[np.int64]:
        """Runs one call on this thread, split for `threads`. Returns its native/task_log.h log."""
        count = c_long()
        log = self._native.log_tasks(self._context, record, threads, *filled, *part, times, count)
        if count.value < 0:
            raise MemoryError(OUT_OF_MEMORY)
        return np.frombuffer(ctypes.string_at(log, 8 * count.value), np.int64)

    def add_column_squares(self, weight: Tensor, sums: Tensor) -> None:
        """Splits the rows into `len(sums)` blocks, and adds each one's column squares to `sums`.

        Each row is first divided by its geometric mean. `weight` must be contiguous bfloat16.
        """
        sizes = map(c_long, weight.shape)
        self._native.add_column_squares(
            self._context, _pointer(weight), *sizes, _pointer(sums), c_long(len(sums))
        )

    def to_int16(self, weight: Tensor, input_scales: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns [outputs, inputs] int16 weights, padded to whole groups, and each row's scale."""
        weight, (outputs, inputs) = weight.bfloat16().contiguous(), weight.shape
        factors = None if input_scales is None else 1 / input_scales
        integers = torch.empty(outputs, inputs + -inputs % GROUP_SIZE, dtype=torch.int16)
        scales = torch.empty(outputs, 1, dtype=torch.bfloat16)
        arguments = _pointer(weight), c_long(outputs), c_long(inputs), _pointer(factors)
        self._native.round_to_int16(self._context, *arguments, _pointer(integers), _pointer(scales))
        return integers, scales

    def read_memory(self, memory: Tensor) -> int:
        arguments = _pointer(memory), c_long(memory.nbytes)
        return int(self._native.measure_reading(self._context, *arguments))

    def multiply_in_registers(self, rounds: int) -> int:
        return int(self._native.measure_arithmetic(self._context, c_long(rounds)))


def _refuse_stale(native: ctypes.CDLL, path: str | None) -> None:
    """Raises if the library was built from other sources: it would misread weights and records."""
    if hasattr(native, "source_digest"):
        native.source_digest.restype = c_long
        if not SOURCES.is_dir() or native.source_digest() == source_digest(SOURCES):
            return
    raise ValueError(
        f"the native library {path} was built from another version of the sources. To rebuild it, "
        "delete it and install vlm-server again: in a checkout, run `pip install -e .`"
    )


def _pointer(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def _may_use_amx() -> bool:
    """Requests AMX permission for this process. Linux before 5.16 and some sandboxes refuse."""
    return not ctypes.CDLL(None).syscall(*map(c_long, AMX_REQUEST))


def _path(variant: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._{variant}")
    return spec.origin if spec else None
