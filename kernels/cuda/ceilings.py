"""A GPU's memory bandwidth and peak bfloat16 arithmetic."""

from collections.abc import Callable

import torch

TRIES = 10
BYTES_READ = 1 << 30
SIDE = 8192


def measure_gpu_ceilings() -> tuple[float, float]:
    """Bytes and operations per second. It leaves the GPU's memory free."""
    memory = torch.ones(BYTES_READ // 4, device="cuda")
    square = torch.randn(SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    rates = BYTES_READ / _least_seconds(memory.sum), 2 * SIDE**3 / _least_seconds(square.mm, square)
    del memory, square
    torch.cuda.empty_cache()
    return rates


def _least_seconds(work: Callable[..., object], *inputs: torch.Tensor) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(TRIES + 1)]
    for mark in marks:
        work(*inputs)
        mark.record()
    torch.cuda.synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1000
