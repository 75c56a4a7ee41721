"""What a capture takes in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Phase = Literal["vision", "prefill", "decode"]
MAX_PROFILED_STEPS = 2000  # so that a capture that nobody stops does not fill the memory


@dataclass(frozen=True)
class ProfilerConfig:
    folder: Path
    delay_steps: int = 0
    max_steps: int = MAX_PROFILED_STEPS
    phase: Phase | None = None  # None: every step
    batch_size: int | None = None  # of the decode steps to take
    neuron_activities: tuple[str, ...] = ("device_profile", "system_profile")
