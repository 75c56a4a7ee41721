"""Measures peak memory bandwidth and arithmetic rate, with the kernels' own threads."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from vlm_server.kernels.cpu.library import Library, runnable_variants
from vlm_server.kernels.memory import huge_page_buffer

TRIES = 7
BYTES_READ = 512 << 20  # larger than any CPU cache
ROUNDS = 100_000


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # with the fastest floating-point instructions


def measure_ceilings() -> Ceilings | None:
    """Measures both peaks in a few seconds. Returns None if no kernel variant runs here."""
    libraries = [Library(variant, torch.get_num_threads()) for variant in runnable_variants()]
    if not libraries:
        return None
    memory = huge_page_buffer(BYTES_READ)
    memory.numpy().fill(1)
    return Ceilings(
        _best_rate(partial(libraries[0].read_memory, memory)),
        max(_best_rate(partial(each.multiply_in_registers, ROUNDS)) for each in libraries),
    )


def _best_rate(work: Callable[[], int]) -> float:
    def rate() -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    return max(rate() for _ in range(TRIES))
