"""Chooses between the native CPU kernels and the reference ops."""

import logging

import torch

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.library import runnable_variants
from vlm_server.kernels.reference.backend import ReferenceBackend

log = logging.getLogger(__name__)


def choose_backend(dtype: str, cpu_kernels: str, threads: int = 0) -> Backend:
    if cpu_kernels == "reference" or dtype == "float32":
        return ReferenceBackend(getattr(torch, dtype))
    variants = runnable_variants()
    if cpu_kernels == "auto" and not variants:
        log.warning(
            "Our kernels need Linux, on x86-64 with AVX2 or on ARM with dot products; "
            "using the slower reference ops"
        )
        return ReferenceBackend(getattr(torch, dtype))
    if cpu_kernels not in ("auto", *variants):
        usable = ", ".join([*variants, "reference"])
        raise ValueError(f"this processor cannot run the {cpu_kernels} kernels, only: {usable}")
    variant = variants[0] if cpu_kernels == "auto" else cpu_kernels
    return CpuBackend(variant, threads or torch.get_num_threads())
