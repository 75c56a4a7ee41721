import pytest
import torch

from cpu_kernels import WITH_INT16, Reference
from vlm_server.kernels.cpu.backend import CpuBackend


@pytest.fixture
def backends(variant):
    torch.manual_seed(0)
    return CpuBackend(variant, 3), Reference(variant)


@pytest.fixture
def int16_ops(variant):
    if variant not in WITH_INT16:
        pytest.skip("these kernels multiply bfloat16")
    torch.manual_seed(0)
    return CpuBackend(variant, 2)
