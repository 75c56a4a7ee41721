"""The profiler's configuration: which steps it records, and where it writes the trace."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Phase = Literal["vision", "prefill", "decode"]
MAX_PROFILED_STEPS = 2000  # bounds the memory of a capture that is never stopped
MAX_BALANCE_THREADS = 1024


@dataclass(frozen=True)
class ProfilerConfig:
    folder: Path
    delay_steps: int = 0
    max_steps: int = MAX_PROFILED_STEPS
    phase: Phase | None = None  # None records every step
    batch_size: int | None = None  # if given, only decode steps of this size are recorded
    neuron_activities: tuple[str, ...] = ("device_profile", "system_profile")
    # If given, the CPU kernels' tasks are recorded as they are split for these numbers of threads.
    balance_threads: tuple[int, ...] = ()
