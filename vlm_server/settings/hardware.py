"""Detects GPUs and Trainium devices, without importing torch."""

import ctypes
import logging
import os
import runpy
import shutil
import sysconfig
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from vlm_server.settings.target import Device
from vlm_server.types.errors import StartError

NATIVE_NEURONX = (2, 14)  # older torch-neuronx packages are XLA-based, or placeholders
NO_NEURON_SDK = (
    "Trainium needs torch-neuronx 2.14 or later, from AWS's Neuron SDK; PyPI has only a "
    "placeholder. Start from a Neuron machine image, or install our `neuron` extra with AWS's "
    "Neuron pip index as --extra-index-url (docs/trainium.md). --device cpu does not need it"
)
NEURON_DEVICES = Path("/sys/devices/virtual/neuron_device")
BEFORE_TRAINIUM2 = "Inf1", "Inf2", "Trn1"  # native torch-neuronx and the NKI library need Trn2
COMPUTE_CAPABILITY_MAJOR = 75  # the CUDA driver's id of this device attribute
FIRST_WITH_BFLOAT16 = 8
NO_DEVICE = 100  # the CUDA driver's error if no GPU is visible

log = logging.getLogger(__name__)


class GpuInfo(NamedTuple):
    memory: int  # in bytes
    generation: int  # the major compute capability
    name: str = "GPU"


def best_device() -> Device:
    if _has_trainium():
        if not (obstacle := _neuron_obstacle()):
            return "neuron"
        log.warning("Not running on the Neuron device: %s", obstacle)
    if not (gpus() or _driver_error()):
        return "cpu"
    if obstacle := _cuda_obstacle(ranks=1):
        log.warning("Running on the CPU and not the GPU: %s", obstacle)
    return "cpu" if obstacle else "cuda"


def require(device: Device, ranks: int) -> None:
    if device == "cuda" and (obstacle := _cuda_obstacle(ranks)):
        raise StartError(f"cannot run on CUDA: {obstacle}")
    if device == "neuron" and (obstacle := _neuron_obstacle()):
        raise StartError(f"cannot run on Neuron: {obstacle}. Use --device cpu")
    if device == "neuron" and _neuronx_version() < NATIVE_NEURONX:
        raise StartError(NO_NEURON_SDK)


def neuron_instance() -> str:
    """Returns the instance type that Neuron's driver reports, such as Trn2, or "" without one."""
    files = NEURON_DEVICES.glob("neuron*/info/architecture/instance_type")
    return next((file.read_text().strip() for file in files), "")


def gpus() -> list[GpuInfo]:
    """Asks NVIDIA's driver for the GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    if not (driver := _driver()):
        return []
    count, handle, generation = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    memory, name, found = ctypes.c_size_t(), ctypes.create_string_buffer(256), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(handle), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        driver.cuDeviceGetAttribute(ctypes.byref(generation), COMPUTE_CAPABILITY_MAJOR, handle)
        driver.cuDeviceGetName(name, len(name), handle)
        found.append(GpuInfo(memory.value, generation.value, name.value.decode(errors="replace")))
    return found


def _cuda_obstacle(ranks: int) -> str | None:
    """Returns why that many ranks cannot run on CUDA, or None if they can."""
    found = gpus()
    if not found and (error := _driver_error()):
        return f"NVIDIA's driver fails to start, with CUDA error {error}; see nvidia-smi"
    if not found:
        return "NVIDIA's driver is missing, or shows no GPU"
    if len(found) < ranks:
        return f"each of {ranks} ranks needs a GPU of its own, and there are {len(found)}"
    if any(gpu.generation < FIRST_WITH_BFLOAT16 for gpu in found[:ranks]):
        return "a GPU before Ampere has no bfloat16"
    if not (needed := _torch_cuda_version()):
        return "the installed torch is a build without CUDA"
    if (supported := _driver_cuda_version()) < needed:
        return (
            f"the installed torch is built for CUDA {needed}, but NVIDIA's driver supports CUDA "
            f"{supported}; update the driver, or install a build of torch for CUDA {supported}"
        )
    return _triton_obstacle()


def _triton_obstacle() -> str | None:
    """Looks for the C compiler and the header that Triton needs at its first kernel launch."""
    if not util.find_spec("triton"):
        return "Triton is missing; install the `cuda` extra"
    if "CC" in os.environ and not shutil.which(os.environ["CC"]):
        return f"Triton needs a C compiler, and CC is {os.environ['CC']!r}, which is not a program"
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc, or set CC"
    # The compiler also searches the folders in these variables.
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in "CPATH", "C_INCLUDE_PATH":
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return (
            f"Triton needs Python.h, which is not in {folders[0]}; install Python's headers, such "
            f"as the package python{sysconfig.get_python_version()}-dev"
        )
    return None


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _driver_error() -> int:
    """Returns the code with which an installed driver fails, as it may after an update."""
    error = int(driver.cuInit(0)) if (driver := _driver()) else 0
    return 0 if error == NO_DEVICE else error


def _driver_cuda_version() -> int:
    """Returns the newest major version of CUDA that the driver runs. Any minor one runs."""
    version = ctypes.c_int()
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _torch_cuda_version() -> int | None:
    """Returns the major version of CUDA that torch is built for, if it is built for one."""
    if not ((spec := util.find_spec("torch")) and spec.origin):
        return None
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.split(".")[0]) if version else None


def _has_trainium() -> bool:
    return any(Path("/dev").glob("neuron[0-9]*"))


def _neuron_obstacle() -> str | None:
    if (instance := neuron_instance()).startswith(BEFORE_TRAINIUM2):
        return f"this instance is {instance}, and the back end needs Trn2 or later"
    return None


def _neuronx_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, metadata.version("torch-neuronx").split(".")[:2]))
    except (metadata.PackageNotFoundError, ValueError):
        return ()
