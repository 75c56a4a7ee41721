"""This machine's limits, measured with the kernels' own threads and instructions."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from vlm_server.kernels.cpu.library import Library, runnable_variants
from vlm_server.kernels.memory import huge_page_buffer

TRIES = 7
BYTES_READ = 512 << 20  # more than any cache holds
ROUNDS = 100_000


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # with the fastest floating-point instructions


def measure_ceilings() -> Ceilings | None:
    """Takes a few seconds. None where the kernels do not run."""
    libraries = [Library(variant, torch.get_num_threads()) for variant in runnable_variants()]
    if not libraries:
        return None
    memory = huge_page_buffer(BYTES_READ)
    memory.numpy().fill(1)
    return Ceilings(
        _best_rate(partial(libraries[0].read_through, memory)),
        max(_best_rate(partial(each.multiply_in_registers, ROUNDS)) for each in libraries),
    )


def _best_rate(work: Callable[[], int]) -> float:
    def rate() -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    return max(rate() for _ in range(TRIES))
