"""Finds the instruction sets that this processor has, by torch's names for them."""

import ctypes
import platform
import re
from collections.abc import Mapping
from pathlib import Path

import torch

AT_HWCAP, AT_HWCAP2 = 16, 26
# Each feature's entry in the process's auxiliary vector, and its bit, as in Linux's asm/hwcap.h.
ARM_BITS = {"dot": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13), "bf16": (AT_HWCAP2, 14)}
APPLE = re.compile(r"^CPU implementer\s*: 0x61$", re.MULTILINE)


def of_this_processor() -> Mapping[str, object]:
    if (platform.system(), platform.machine()) != ("Linux", "aarch64"):
        return torch.cpu.get_capabilities()
    # Linux is asked directly, because the torch 2.10 of `make test-arm` lacks get_capabilities.
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    entries = {entry: getauxval(entry) for entry in (AT_HWCAP, AT_HWCAP2)}
    return of_arm_processor(entries, Path("/proc/cpuinfo").read_text())


def of_arm_processor(entries: Mapping[int, int], cpuinfo: str) -> dict[str, bool]:
    """Decodes what Linux reports. `apple` is set on Apple's cores, as under Docker on a Mac."""
    has = {name: bool(entries[entry] >> bit & 1) for name, (entry, bit) in ARM_BITS.items()}
    return has | {"apple": bool(APPLE.search(cpuinfo))}
