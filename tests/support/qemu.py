"""The emulated ARM processors of `make test-arm`."""

import os
from pathlib import Path

ARM = Path(__file__).resolve().parents[2] / ".venv/arm"  # see tests/arm/environment.py
# Neoverse N1 lacks BF16 and I8MM, so any such instruction in `neon` would be fatal. qemu emulates
# SVE and pointer authentication slowly, and the kernels use neither.
PROCESSORS = {"neon": "neoverse-n1", "neon_bf16": "max,sve=off,pauth=off"}


def on(processor):
    """Returns the environment variables that make qemu emulate this processor."""
    return os.environ | {"QEMU_CPU": processor, "OMP_NUM_THREADS": "1"}
