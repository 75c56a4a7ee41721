"""Measures a GPU's memory bandwidth and peak bfloat16 arithmetic."""

from collections.abc import Callable

import torch

TRIES = 10
BYTES_READ = 1 << 30
MATRIX_SIZE = 8192


def measure_gpu_ceilings() -> tuple[float, float]:
    """Returns bytes per second and FLOP/s, and frees the GPU memory that it used."""
    memory = torch.ones(BYTES_READ // 4, device="cuda")
    square = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    rates = (
        BYTES_READ / _best_seconds(memory.sum),
        2 * MATRIX_SIZE**3 / _best_seconds(square.mm, square),
    )
    del memory, square
    torch.cuda.empty_cache()
    return rates


def _best_seconds(work: Callable[..., object], *inputs: torch.Tensor) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TRIES + 1)]
    for event in events:
        work(*inputs)
        event.record()
    torch.cuda.synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1000
