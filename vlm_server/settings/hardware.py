"""Detects GPUs and Trainium devices, without importing torch."""

import ctypes
import logging
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from vlm_server.settings.target import Device
from vlm_server.types.errors import StartError

NATIVE_NEURONX = (2, 14)  # older torch-neuronx packages are XLA-based, or placeholders
NO_NEURON_SDK = (
    "Trainium needs torch-neuronx 2.14 or later, from AWS's Neuron SDK; PyPI has only a "
    "placeholder. Start from a Neuron machine image, or install our `neuron` extra with AWS's "
    "Neuron pip index as --extra-index-url (docs/trainium.md). --device cpu does without"
)
COMPUTE_CAPABILITY_MAJOR = 75  # the CUDA driver's id of this device attribute
FIRST_WITH_BFLOAT16 = 8

log = logging.getLogger(__name__)


class Gpu(NamedTuple):
    memory: int  # in bytes
    generation: int  # the major compute capability


def best_device() -> Device:
    if _has_trainium():
        return "neuron"
    if not gpus():
        return "cpu"
    if obstacle := _cuda_obstacle(ranks=1):
        log.warning("Running on the CPU and not the GPU: %s", obstacle)
    return "cpu" if obstacle else "cuda"


def require(device: Device, ranks: int) -> None:
    if device == "cuda" and (obstacle := _cuda_obstacle(ranks)):
        raise StartError(f"cannot run on CUDA: {obstacle}")
    if device == "neuron" and _neuronx_version() < NATIVE_NEURONX:
        raise StartError(NO_NEURON_SDK)


def gpus() -> list[Gpu]:
    """Asks NVIDIA's driver for the GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, handle, generation = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    memory, found = ctypes.c_size_t(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(handle), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        driver.cuDeviceGetAttribute(ctypes.byref(generation), COMPUTE_CAPABILITY_MAJOR, handle)
        found.append(Gpu(memory.value, generation.value))
    return found


def _cuda_obstacle(ranks: int) -> str | None:
    """Returns why that many ranks cannot run on CUDA, or None if they can."""
    found = gpus()
    if not found:
        return "NVIDIA's driver is missing, or shows no GPU"
    if len(found) < ranks:
        return f"each of {ranks} ranks needs a GPU of its own, and there are {len(found)}"
    if any(gpu.generation < FIRST_WITH_BFLOAT16 for gpu in found[:ranks]):
        return "a GPU before Ampere has no bfloat16"
    if not _torch_has_cuda():
        return "the installed torch is a build without CUDA"
    return None if util.find_spec("triton") else "Triton is missing; install the `cuda` extra"


def _has_trainium() -> bool:
    return any(Path("/dev").glob("neuron[0-9]*"))


def _torch_has_cuda() -> bool:
    spec = util.find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/libtorch_cuda.*")))


def _neuronx_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, metadata.version("torch-neuronx").split(".")[:2]))
    except (metadata.PackageNotFoundError, ValueError):
        return ()
