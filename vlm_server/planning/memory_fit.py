"""Sizes the KV cache to the device's memory, and refuses a set-up that does not fit."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from vlm_server.planning.memory import rank_memory
from vlm_server.settings import container, hardware
from vlm_server.settings.limits import CacheGroup
from vlm_server.types.errors import StartError

if TYPE_CHECKING:
    from vlm_server.planning.deployment import Deployment
    from vlm_server.settings.settings import Settings

RANK_BYTES = 128 << 20  # a lower bound on what Python and torch take in each rank
# On a CPU, the KV cache takes by default at most this fraction of the memory that is left after
# loading the model. Activations and requests need the rest, and it takes less if activations
# need more.
CPU_KV_FRACTION = 0.5
NEURON_CORE_BYTES = 12 * 10**9  # for each physical core of a Trainium2 chip
RUNTIME_BYTES = 2 << 30  # an accelerator's context, collective buffers and compiled graphs
# The default of `gpu_memory_utilization`. It is lower on Trainium, whose compiled graphs allocate
# scratch memory that cannot be counted beforehand.
DEFAULT_UTILIZATION = {"cuda": 0.9, "neuron": 0.7}
TIGHT_GPU_UTILIZATION = 0.95  # the default on a GPU where 0.9 cannot hold one full context
WHOLE_REPLICAS = (
    ". Each of data_parallel_size's replicas holds the whole model, with all its experts, so give "
    "their devices to tensor_parallel_size instead"
)

log = logging.getLogger(__name__)


class InsufficientMemory(StartError):
    """The model and its KV cache do not fit in memory.

    `deployment` has the smallest KV cache that the settings allow, for the `plan` command to show.
    """

    def __init__(self, message: str, deployment: "Deployment") -> None:
        super().__init__(message)
        self.deployment = deployment

    def __reduce__(self) -> tuple[type[StartError], tuple[str]]:
        """Pickles this error as a plain StartError with the same message, without `deployment`."""
        return StartError, (str(self),)


def fit_to_memory(
    deployment: "Deployment", settings: "Settings", gpu: hardware.GpuInfo | None = None
) -> "Deployment":
    """Returns the deployment with a KV cache that fits. An explicit cache size is never changed.

    `gpu` stands for each rank's GPU, in place of this machine's.
    """
    is_explicit = settings.kv_cache_memory_bytes is not None
    if deployment.target.device == "cpu":
        return _fit_to_host(deployment, is_explicit)
    if (capacity := _accelerator_bytes(deployment, gpu)) is None:
        return deployment
    if not is_explicit:
        return _fit_to_accelerator(deployment, capacity, settings)
    memory = rank_memory(deployment, 0)
    if (needed := sum(memory) + RUNTIME_BYTES) > capacity:
        raise InsufficientMemory(
            f"a rank needs {_gib(needed)}, with {_gib(memory.kv_cache)} of KV cache, but its "
            f"device has {_gib(capacity)}; lower kv_cache_memory_bytes, or raise "
            "tensor_parallel_size",
            deployment,
        )
    return deployment


def require_free_memory(deployment: "Deployment", rank: int, free: int) -> None:
    """Refuses a GPU with too little free memory. The KV cache was sized by its total memory."""
    if (needed := sum(rank_memory(deployment, rank))) > free:
        raise StartError(
            f"GPU {rank} has {_gib(free)} free, and {_gib(needed)} are needed. nvidia-smi shows "
            "which processes use it; stop them, choose another GPU with CUDA_VISIBLE_DEVICES, or "
            "lower gpu_memory_utilization or kv_cache_memory_bytes"
        )


def _fit_to_host(deployment: "Deployment", is_explicit: bool) -> "Deployment":
    """Shrinks a default-sized KV cache to fit the host's memory, or raises InsufficientMemory.

    Linux backs a KV page with memory only when it is first written. Without this check, too large
    a cache would start normally and run out of memory days later.
    """
    mesh, pools = deployment.mesh, deployment.pools
    ranks = [rank_memory(deployment, rank) for rank in range(mesh.world_size)]
    memory, weights = container.memory_bytes(), sum(rank.weights for rank in ranks)
    spare = memory - weights - mesh.world_size * RANK_BYTES
    for_cache = min(spare * CPU_KV_FRACTION, spare - sum(rank.activations for rank in ranks))
    groups, budget = deployment.limits.cache_groups, int(for_cache / mesh.text_tp_size)
    if not is_explicit and budget < pools.total_bytes(groups):
        groups = pools.within(budget)
    if (kv_bytes := mesh.text_tp_size * pools.total_bytes(groups)) > spare:
        setting = "kv_cache_memory_bytes" if is_explicit else "max_model_len"
        raise InsufficientMemory(
            f"too little memory: there are {_gib(memory)}, and at least "
            f"{_gib(memory - spare + kv_bytes)} are needed, with {_gib(weights)} of "
            f"weights and {_gib(kv_bytes)} of KV cache (see {setting})",
            _with_groups(deployment, groups),
        )
    if groups != deployment.limits.cache_groups:
        log.info("The KV cache is cut down to suit %s of memory", _gib(memory))
    return _with_groups(deployment, groups)


def _accelerator_bytes(deployment: "Deployment", gpu: hardware.GpuInfo | None) -> int | None:
    """Returns the memory of the smallest rank's device, or None if there is no GPU to go by."""
    if deployment.target.device == "neuron":
        return NEURON_CORE_BYTES * deployment.target.neuron_cores
    gpu = gpu or min(hardware.gpus()[: deployment.mesh.world_size], default=None)
    return gpu.memory if gpu else None


def _fit_to_accelerator(
    deployment: "Deployment", capacity: int, settings: "Settings"
) -> "Deployment":
    """Sizes the KV cache to the memory that the model leaves within `gpu_memory_utilization`."""
    device, memory, pools = deployment.target.device, rank_memory(deployment, 0), deployment.pools
    utilization = settings.gpu_memory_utilization
    allowed = int(capacity * (utilization or DEFAULT_UTILIZATION[device]))
    fixed = memory.weights + memory.activations + RUNTIME_BYTES
    least = fixed + pools.total_bytes(pools.within(0))
    if is_tight := device == "cuda" and not utilization and least > allowed:
        allowed = int(capacity * TIGHT_GPU_UTILIZATION)
    groups = pools.within(allowed - fixed)
    if fixed + (kv_bytes := pools.total_bytes(groups)) > allowed:
        raise InsufficientMemory(
            f"a rank needs {fixed / 2**30:.1f} GiB, and {kv_bytes / 2**30:.1f} more for a "
            f"max_model_len of {deployment.limits.max_model_len}, but gpu_memory_utilization "
            f"allows {allowed / 2**30:.1f}; raise that or tensor_parallel_size, or lower "
            f"max_model_len{WHOLE_REPLICAS if settings.data_parallel_size > 1 else ''}",
            _with_groups(deployment, groups),
        )
    if is_tight:
        log.info("gpu_memory_utilization is %g, to hold one full context", TIGHT_GPU_UTILIZATION)
    return _with_groups(deployment, groups)


def _with_groups(deployment: "Deployment", groups: tuple[CacheGroup, ...]) -> "Deployment":
    return replace(deployment, limits=replace(deployment.limits, cache_groups=groups))


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
